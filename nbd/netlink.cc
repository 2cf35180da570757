#include "nbd/netlink.h"

#include <linux/nbd-netlink.h>
#include <netlink/genl/ctrl.h>
#include <netlink/genl/genl.h>

#include <cerrno>

#include "farblk/error.h"

namespace farblk::nbd {
namespace {

constexpr std::string_view kReachDriver = "cannot reach the kernel's NBD driver";

void check_built(bool succeeded) {
  if (!succeeded) throw Error(ENOMEM, kReachDriver);
}

int keep_index(nl_msg* answer, void* index) {
  if (nlattr* found = nlmsg_find_attr(nlmsg_hdr(answer), GENL_HDRLEN, NBD_ATTR_INDEX)) {
    *static_cast<std::optional<std::uint32_t>*>(index) = nla_get_u32(found);
  }
  return NL_OK;
}

// libnl's own codes lump several errno values together.
int keep_errno(sockaddr_nl* /*sender*/, nlmsgerr* error, void* code) {
  *static_cast<int*>(code) = -error->error;
  return NL_STOP;
}

int keep_success(nl_msg* /*answer*/, void* code) {
  *static_cast<int*>(code) = 0;
  return NL_STOP;
}

}  // namespace

DriverCommand::DriverCommand(int command)
    : socket_(nl_socket_alloc(), nl_socket_free), message_(nlmsg_alloc(), nlmsg_free) {
  check_built(socket_ && message_);
  if (const int result = genl_connect(socket_.get()); result < 0) {
    throw Error(EIO, kReachDriver, nl_geterror(result), "allow netlink sockets (AF_NETLINK)");
  }
  const int family = genl_ctrl_resolve(socket_.get(), NBD_GENL_FAMILY_NAME);
  if (family < 0) {
    throw Error(ENODEV, kReachDriver, "the nbd module is not loaded",
                "run 'modprobe nbd' (on the host, if this is a container), or use --nbd");
  }
  check_built(genlmsg_put(message_.get(), NL_AUTO_PORT, NL_AUTO_SEQ, family, 0, 0, command,
                          NBD_GENL_VERSION) != nullptr);
}

void DriverCommand::put_index(std::uint32_t index) {
  check_built(nla_put_u32(message_.get(), NBD_ATTR_INDEX, index) == 0);
}

void DriverCommand::put(int attribute, std::uint64_t value) {
  check_built(nla_put_u64(message_.get(), attribute, value) == 0);
}

void DriverCommand::put(int attribute, const std::string& text) {
  check_built(nla_put_string(message_.get(), attribute, text.c_str()) == 0);
}

void DriverCommand::put_socket(int socket) {
  nlattr* list = nla_nest_start(message_.get(), NBD_ATTR_SOCKETS);
  nlattr* item = nla_nest_start(message_.get(), NBD_SOCK_ITEM);
  check_built(list != nullptr && item != nullptr &&
              nla_put_u32(message_.get(), NBD_SOCK_FD, socket) == 0);
  nla_nest_end(message_.get(), item);
  nla_nest_end(message_.get(), list);
}

int DriverCommand::run() {
  constexpr int kUnanswered = -1;
  int code = kUnanswered;
  nl_socket_modify_cb(socket_.get(), NL_CB_VALID, NL_CB_CUSTOM, keep_index, &answered_index_);
  nl_socket_modify_cb(socket_.get(), NL_CB_ACK, NL_CB_CUSTOM, keep_success, &code);
  nl_socket_modify_err_cb(socket_.get(), NL_CB_CUSTOM, keep_errno, &code);
  int result = nl_send_auto(socket_.get(), message_.get());
  while (result >= 0 && code == kUnanswered) result = nl_recvmsgs_default(socket_.get());
  return code == kUnanswered ? EIO : code;
}

}  // namespace farblk::nbd
