// Preloaded into a program, this makes Soft-RoCE behave more like an adapter. FARBLK_ADAPTER names
// a folder, whose files the test may change at any time:
//
//   delay, delay-CALL   milliseconds that each call to the firmware takes, or each such call
//   broadcom            if it exists: the vendor is that, and a send with invalidate is refused
//   bad-completion      if it exists: it is removed, and the next completion fails
//   events              a FIFO, if it exists: each byte is an asynchronous event of that type;
//                       with 64 added, it is about a queue of some other part of the program
//   calls               gets a line for each call to the firmware: its thread, name and details
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <rdma/rdma_cma.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <chrono>
#include <fstream>
#include <string>
#include <thread>
#include <utility>

namespace {

std::string file(const std::string& name) {
  const char* folder = secure_getenv("FARBLK_ADAPTER");
  return std::string(folder != nullptr ? folder : "") + "/" + name;
}

bool exists(const std::string& name) { return access(file(name).c_str(), F_OK) == 0; }

void note(const std::string& line) {
  std::array<char, 16> thread{};
  pthread_getname_np(pthread_self(), thread.data(), thread.size());
  std::ofstream(file("calls"), std::ios::app) << std::string(thread.data()) + " " + line + "\n";
}

void wait_for_firmware(const std::string& call) {
  int milliseconds = 0;
  std::ifstream(file(exists("delay-" + call) ? "delay-" + call : "delay")) >> milliseconds;
  std::this_thread::sleep_for(std::chrono::milliseconds(milliseconds));
  note(call);
}

template <class Function>
Function* library(Function* /*ours*/, const char* name) {
  static void* const handle = dlopen("librdmacm.so.1", RTLD_NOW);  // It brings libibverbs.
  return reinterpret_cast<Function*>(dlsym(handle, name));
}

#define REAL(name) library(name, #name)
#define SLOW(name) (wait_for_firmware(#name), REAL(name))

std::atomic<decltype(ibv_context_ops::post_send)> real_post_send;
std::atomic<decltype(ibv_context_ops::poll_cq)> real_poll_cq;
std::atomic<ibv_qp*> newest_pair;
std::array<int, 1024> real_event_files;  // By the descriptor of the FIFO that took their place.

// The kernel must be shown its own file for events when a queue is made.
template <class Create>
auto with_real_event_file(ibv_context* context, Create create) {
  if (!exists("events")) return create();
  const int fifo = std::exchange(context->async_fd, real_event_files.at(context->async_fd));
  const auto result = create();
  context->async_fd = fifo;
  return result;
}

int post_send_like_broadcom(ibv_qp* pair, ibv_send_wr* first, ibv_send_wr** rejected) {
  for (ibv_send_wr* work = first; work != nullptr; work = work->next) {
    *rejected = work;
    if (work->opcode == IBV_WR_SEND_WITH_INV) return EINVAL;
  }
  return real_post_send.load()(pair, first, rejected);
}

int poll_with_faults(ibv_cq* queue, int room, ibv_wc* completions) {
  const int count = real_poll_cq.load()(queue, room, completions);
  if (count > 0 && unlink(file("bad-completion").c_str()) == 0) {
    completions[0].status = IBV_WC_LOC_PROT_ERR;
    completions[0].vendor_err = 0x51;
  }
  return count;
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

ibv_context* ibv_open_device(ibv_device* device) {
  ibv_context* context = SLOW(ibv_open_device)(device);
  note(std::string("opened ") + device->name);
  if (context == nullptr) return nullptr;
  real_post_send = context->ops.post_send;
  real_poll_cq = context->ops.poll_cq;
  if (exists("broadcom")) context->ops.post_send = post_send_like_broadcom;
  if (exists("events")) {
    context->ops.poll_cq = poll_with_faults;
    const int fifo = open(file("events").c_str(), O_RDWR | O_CLOEXEC);
    real_event_files.at(fifo) = std::exchange(context->async_fd, fifo);
  }
  return context;
}

int ibv_get_async_event(ibv_context* context, ibv_async_event* event) {
  if (!exists("events")) return REAL(ibv_get_async_event)(context, event);
  char type = 0;
  if (read(context->async_fd, &type, 1) != 1) return -1;
  constexpr char kForeign = 64;
  static ibv_cq foreign_queue;
  static ibv_qp foreign_pair{.send_cq = &foreign_queue};
  ibv_qp* pair = type >= kForeign ? &foreign_pair : newest_pair.load();
  event->event_type = static_cast<ibv_event_type>(type % kForeign);
  event->element.qp = pair;
  if (event->event_type == IBV_EVENT_CQ_ERR) event->element.cq = pair->send_cq;
  return 0;
}

void ibv_ack_async_event(ibv_async_event* event) {
  if (!exists("events")) REAL(ibv_ack_async_event)(event);
}

int ibv_query_device(ibv_context* context, ibv_device_attr* device_attr) {
  const int result = SLOW(ibv_query_device)(context, device_attr);
  if (exists("broadcom")) device_attr->vendor_id = 0x14E4;
  return result;
}

ibv_mr* ibv_reg_mr_iova2(ibv_pd* pd, void* addr, size_t length, uint64_t iova, unsigned access) {
  const std::string call = length >= 4 << 20 ? "large_registration" : "small_registration";
  note("began " + call);
  wait_for_firmware(call);
  note((access & IBV_ACCESS_RELAXED_ORDERING) != 0 ? "relaxed" : "strict");
  return REAL(ibv_reg_mr_iova2)(pd, addr, length, iova, access);
}

int ibv_modify_qp(ibv_qp* qp, ibv_qp_attr* attr, int attr_mask) {
  if (attr->qp_state == IBV_QPS_RESET) wait_for_firmware("reset");
  const int result = SLOW(ibv_modify_qp)(qp, attr, attr_mask);
  ibv_qp_attr now{};
  ibv_qp_init_attr initial{};
  constexpr int kSettings = IBV_QP_TIMEOUT | IBV_QP_PATH_MTU;
  if (result == 0 && (attr_mask & IBV_QP_TIMEOUT) != 0 &&
      REAL(ibv_query_qp)(qp, &now, kSettings, &initial) == 0) {
    note("connected ack-timeout=" + std::to_string(now.timeout) +
         " mtu=" + std::to_string(128 << now.path_mtu));
  }
  // Soft-RoCE forgets the service level, so that one is noted as it was asked for.
  if ((attr_mask & IBV_QP_AV) != 0) note("routed sl=" + std::to_string(attr->ah_attr.sl));
  return result;
}

ibv_qp* ibv_create_qp(ibv_pd* pd, ibv_qp_init_attr* qp_init_attr) {
  return newest_pair = SLOW(ibv_create_qp)(pd, qp_init_attr);
}
int rdma_create_qp(rdma_cm_id* id, ibv_pd* pd, ibv_qp_init_attr* qp_init_attr) {
  const int result =
      with_real_event_file(id->verbs, [&] { return SLOW(rdma_create_qp)(id, pd, qp_init_attr); });
  newest_pair = id->qp;
  return result;
}
ibv_cq* ibv_create_cq(ibv_context* context, int cqe, void* cq_context, ibv_comp_channel* channel,
                      int comp_vector) {
  return with_real_event_file(
      context, [&] { return SLOW(ibv_create_cq)(context, cqe, cq_context, channel, comp_vector); });
}
int ibv_query_qp(ibv_qp* qp, ibv_qp_attr* attr, int attr_mask, ibv_qp_init_attr* init_attr) {
  return SLOW(ibv_query_qp)(qp, attr, attr_mask, init_attr);
}
ibv_pd* ibv_alloc_pd(ibv_context* context) { return SLOW(ibv_alloc_pd)(context); }
int ibv_dealloc_pd(ibv_pd* pd) { return SLOW(ibv_dealloc_pd)(pd); }
int ibv_dereg_mr(ibv_mr* mr) { return SLOW(ibv_dereg_mr)(mr); }
int ibv_destroy_qp(ibv_qp* qp) { return SLOW(ibv_destroy_qp)(qp); }
int ibv_destroy_cq(ibv_cq* cq) { return SLOW(ibv_destroy_cq)(cq); }
int ibv_close_device(ibv_context* context) { return SLOW(ibv_close_device)(context); }

}  // extern "C"
#pragma GCC visibility pop
