#include "coordinator/access/peer_account.h"

#include <absl/cleanup/cleanup.h>
#include <arpa/inet.h>
#include <grp.h>
#include <linux/inet_diag.h>
#include <linux/netlink.h>
#include <linux/sock_diag.h>
#include <netinet/tcp.h>
#include <pwd.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <iterator>
#include <map>
#include <sstream>
#include <vector>

#include "common/files.h"
#include "common/text.h"

namespace halfstep::coordinator {
namespace {

// The name and the group that the user database has for `account`.
std::optional<std::pair<std::string, gid_t>> LookUp(uid_t account) {
  std::vector<char> text(1 << 16);
  passwd entry{};
  passwd* found = nullptr;
  if (getpwuid_r(account, &entry, text.data(), text.size(), &found) != 0 || found == nullptr)
    return std::nullopt;
  return std::pair(entry.pw_name, entry.pw_gid);
}

bool IsListedInGroup(uid_t account, gid_t group) {
  constexpr int kMaxGroups = 65536;
  const auto entry = LookUp(account);
  if (!entry) return false;
  std::vector<gid_t> groups(kMaxGroups);
  int count = kMaxGroups;
  if (getgrouplist(entry->first.c_str(), entry->second, groups.data(), &count) < 0) return false;
  return std::count(groups.begin(), groups.begin() + count, group) > 0;
}

// By the process's real ids, which to run a set-id program does not change.
bool ProcessHasGroup(const Path& process, uid_t account, gid_t group) {
  std::map<std::string, std::vector<uint32_t>> ids;
  std::ifstream status(process / "status");
  for (std::string line, key; std::getline(status, line);) {
    std::istringstream words(line);
    if (words >> key) ids[key].assign(std::istream_iterator<uint32_t>(words), {});
  }
  return !ids["Uid:"].empty() && ids["Uid:"][0] == account && !ids["Gid:"].empty() &&
         (ids["Gid:"][0] == group || std::ranges::count(ids["Groups:"], group) > 0);
}

}  // namespace

std::optional<uid_t> OwnerOfConnection(const Address& peer, const Address& own) {
  struct {
    nlmsghdr header;
    inet_diag_req_v2 query;
  } request{};
  request.header = {.nlmsg_len = sizeof(request),
                    .nlmsg_type = SOCK_DIAG_BY_FAMILY,
                    .nlmsg_flags = NLM_F_REQUEST};
  inet_diag_req_v2& query = request.query;
  query.sdiag_family = peer.host.find(':') == std::string::npos ? AF_INET : AF_INET6;
  query.sdiag_protocol = IPPROTO_TCP;
  query.id.idiag_sport = htons(static_cast<uint16_t>(peer.port));
  query.id.idiag_dport = htons(static_cast<uint16_t>(own.port));
  query.id.idiag_cookie[0] = query.id.idiag_cookie[1] = INET_DIAG_NOCOOKIE;
  if (inet_pton(query.sdiag_family, peer.host.c_str(), query.id.idiag_src) != 1 ||
      inet_pton(query.sdiag_family, own.host.c_str(), query.id.idiag_dst) != 1)
    return std::nullopt;

  const int netlink = socket(AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC, NETLINK_SOCK_DIAG);
  if (netlink < 0) return std::nullopt;
  const absl::Cleanup release = [netlink] { close(netlink); };
  struct {
    nlmsghdr header;
    inet_diag_msg found;
  } reply{};
  if (send(netlink, &request, sizeof(request), 0) < 0 ||
      recv(netlink, &reply, sizeof(reply), 0) != sizeof(reply) ||
      reply.header.nlmsg_type != SOCK_DIAG_BY_FAMILY)
    return std::nullopt;
  // A socket that its process has closed shows as root's, and for one that is gone the kernel gives
  // whichever listens on its port.
  if (reply.found.idiag_state != TCP_ESTABLISHED || reply.found.idiag_inode == 0)
    return std::nullopt;
  return reply.found.idiag_uid;
}

std::string NameOfAccount(uid_t account) {
  const auto entry = LookUp(account);
  return entry ? Printable(entry->first) : fmt::format("uid {}", account);
}

bool IsInGroup(uid_t account, gid_t group) {
  return IsListedInGroup(account, group) ||
         std::ranges::any_of(ListFolder("/proc").value_or(std::vector<std::string>()),
                             [&](const std::string& name) {
                               return std::isdigit(static_cast<unsigned char>(name[0])) != 0 &&
                                      ProcessHasGroup(Path("/proc") / name, account, group);
                             });
}

}  // namespace halfstep::coordinator
