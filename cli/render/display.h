// What the commands print. Text that came from a job or a server is made printable here.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "common/report/event_text.h"
#include "halfstep/v1/job_service.pb.h"

namespace halfstep::cli {

// Writes `text` to standard output as it is, and flushes. A closed pipe does not stop a run.
void Print(std::string_view text);
// Writes `json` to standard output on one line.
void PrintJson(const Json& json);
// Writes `line`, made printable, and a newline to standard error.
void Remark(std::string_view line);

// Formats `number` with separators, as in "21,300".
std::string Thousands(double number);

// The cells of one row of a table.
using Row = std::vector<std::string>;

// Lays `rows` out in aligned columns. The text ends in a newline.
std::string Table(std::vector<Row> rows);
// Returns the table of `jobs` that `halfstep list` prints, with a final newline.
std::string JobTable(const v1::ListJobsResponse& jobs);
// Returns the table of `workers` that `halfstep workers` prints, with a final newline.
std::string WorkerTable(const v1::ListWorkersResponse& workers);
// Returns what `halfstep status` prints for `job`, with a final newline.
std::string JobStatus(const v1::Job& job);

// Describes `event` after its time, without a final newline.
std::string HistoryText(const v1::Event& event);
// Describes the progress of `job`, as in "step 40/2000  loss 2.913  scale 65536  21,300 tokens/s
// 1m10s left".
std::string ProgressText(const v1::Job& job);
// Describes what a probe ran on, as in "tale on cpu, with its own data".
std::string ProbeHeading(const v1::ProbeResult& result);

// Describes the data of a preview or a preparation, with a line for each warning.
std::string DataSummaryText(const v1::ProbeResult& result);

}  // namespace halfstep::cli
