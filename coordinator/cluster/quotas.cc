#include "coordinator/cluster/quotas.h"

#include <algorithm>
#include <map>

namespace halfstep::coordinator {
namespace {

std::map<const Request*, int64_t> ShareOut(std::vector<Request*> requests, int64_t quota) {
  std::ranges::stable_sort(requests, {}, [](const Request* request) {
    return std::pair(-request->priority, request->held.empty());
  });
  std::map<const Request*, int64_t> shares;
  for (const Request* request : requests)
    quota -= shares[request] = request->min <= quota ? request->min : 0;
  for (; quota > 0; --quota) {
    std::erase_if(requests, [&](const Request* request) {
      return shares[request] == 0 || shares[request] >= request->max;
    });
    if (requests.empty()) break;
    ++shares[std::ranges::min(requests, {}, [&](const Request* request) {
      return std::pair(-request->priority, shares[request]);
    })];
  }
  return shares;
}

}  // namespace

void ApplyQuota(std::span<Request* const> requests, int64_t quota) {
  const auto shares = ShareOut({requests.begin(), requests.end()}, quota);
  int64_t room = quota;
  for (const Request* request : requests) room -= std::ssize(request->held) + request->leaving;
  for (Request* request : requests) {
    const int64_t share = shares.at(request);
    for (; std::ssize(request->held) > share; request->held.pop_back())
      request->yields.push_back(request->held.back().id);
    const int64_t held = std::ssize(request->held);
    request->max = std::min(share, held + std::max<int64_t>(room, 0));
    request->is_over_quota = request->max < request->min;
    if (request->is_over_quota) request->min = request->max = held;
    room -= request->max - held;
  }
}

}  // namespace halfstep::coordinator
