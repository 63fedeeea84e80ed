// What the commands print. Text that came from a job or a server is made printable here.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "common/spec/json.h"
#include "halfstep/v1/job_service.pb.h"

namespace halfstep::cli {

// Write to standard output or error, and flush. A closed pipe does not stop a run.
void Print(std::string_view text);
void PrintJson(const Json& json);  // On one line.
void Remark(std::string_view line);

// "21,300"
std::string Thousands(double number);

// The steps that a job is to take, or 0 if its epochs have yet to be counted.
int64_t TotalSteps(const v1::Job& job);

using Row = std::vector<std::string>;

// These end in a newline.
std::string Table(std::vector<Row> rows);
std::string JobTable(const v1::ListJobsResponse& jobs);
std::string WorkerTable(const v1::ListWorkersResponse& workers);
std::string JobStatus(const v1::Job& job);

// These do not.
std::string EventText(const v1::Event& event);
// The same, with its time.
std::string HistoryText(const v1::Event& event);
// "scale 65536", or "in fp32" for an attempt that was not in the job's own recipe.
std::string PrecisionText(const v1::AttemptEvent& attempt);
// The segments that come closest to each end of the range.
std::string StatisticsText(const v1::StatisticsEvent& statistics);
// "step 40/2000  loss 2.913  scale 65536  21,300 tokens/s  1m10s left"
std::string ProgressText(const v1::Job& job);

}  // namespace halfstep::cli
