// The rig's stand-in for CANN's runtime: Ascend 910B cards whose memory is the host's.
// Kernels run in a process of their own (device.py), since the frameworks launch from threads while another holds
// Python's lock. Every entry point that is not here is a stub from build.py.
#define _GLIBCXX_USE_CXX11_ABI 0  // CANN's
#include <fcntl.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cstdarg>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <map>
#include <memory>
#include <mutex>
#include <string>

namespace {

constexpr int kDevices = 2, kMostAxes = 32, kMostWords = 64, kMemoryDescriptor = 9;
constexpr int kNoContext = 107002, kBadDevice = 107001, kNoMemory = 207001, kInternal = 507899;
constexpr int kFloat32 = 0, kUint8 = 4, kInt64 = 9, kBool = 12, kComplex128 = 17;  // of aclDataType
constexpr int kFractalNz = 29, kTile = 16;

// device.py and memory.py know these layouts.
struct Object {  // a tensor; a scalar, an array or a list is one too, with its own copy of the values
  int64_t dtype, format, rank, offset;
  void* data;
  int64_t shape[kMostAxes], strides[kMostAxes];
};
struct Request {
  char name[128];
  int64_t device;
  double floats[8];  // the caller's floating-point registers
  int64_t words[kMostWords];  // its other registers, and then its stack
};
struct Answer {
  int64_t code, is_fault;
  char message[1024];
};

std::mutex device_mutex, memory_mutex;
std::map<void*, size_t> mapped;
int current_device = -1, channel = -1, fault_code = 0;
pid_t opened_by = 0;
std::string fault_message;
thread_local std::string recent_message;

void transfer(bool sending, void* start, size_t size) {
  for (char* at = static_cast<char*>(start); size;) {
    ssize_t moved = sending ? send(channel, at, size, MSG_NOSIGNAL) : recv(channel, at, size, 0);
    if (moved < 0 && errno == EINTR) continue;
    if (moved <= 0) abort();  // the device's process has ended
    at += moved, size -= moved;
  }
}

void start_device() {
  int ends[2], memory = open("/proc/self/mem", O_RDWR | O_CLOEXEC);
  socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends);
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, ends[1], STDIN_FILENO);
  posix_spawn_file_actions_adddup2(&actions, memory, kMemoryDescriptor);
  const char* command[] = {"sh", "-c", "eval \"$RIG_DEVICE\"", nullptr};
  posix_spawnp(nullptr, "sh", &actions, nullptr, const_cast<char**>(command), environ);
  close(ends[1]);
  close(memory);
  channel = ends[0];
}

int allocate(void** address, size_t size) {
  *address = mmap(nullptr, size + 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (*address == MAP_FAILED) return kNoMemory;
  std::lock_guard<std::mutex> hold(memory_mutex);
  mapped[*address] = size + 1;
  return 0;
}

int release(void* address) {
  std::lock_guard<std::mutex> hold(memory_mutex);
  if (auto entry = mapped.extract(address)) munmap(address, entry.mapped());
  return 0;
}

Object* hold_values(int dtype, const void* values, int64_t count, size_t bytes) {
  return new Object{dtype, 0, 1, 0, memcpy(malloc(bytes + 1), values, bytes), {count}, {1}};
}

// As on an NPU, a kernel's fault shows when the host next waits for the device, and every time after.
int synchronise() {
  if (fault_code) recent_message = fault_message;
  return fault_code;
}

}  // namespace

// What MindSpore's plugin needs of the graph engine. It fills this table while it loads.
namespace ge {
struct StatusFactory {
  static StatusFactory* Instance();
  std::map<uint32_t, std::string> descriptions;
};
StatusFactory* StatusFactory::Instance() {
  static StatusFactory* only = new StatusFactory;
  return only;
}

// It builds an Operator for each kernel that goes through the compiler. These hold nothing, in the right layout.
struct AscendString {
  AscendString(const char*);
  std::shared_ptr<void> text;
};
AscendString::AscendString(const char*) {}

struct Operator {
  Operator(const std::string&);
  Operator(const std::string&, const std::string&);
  Operator(const AscendString&, const AscendString&);
  virtual ~Operator() = default;
  std::shared_ptr<void> implementation;
};
Operator::Operator(const std::string&) {}
Operator::Operator(const std::string&, const std::string&) {}
Operator::Operator(const AscendString&, const AscendString&) {}

struct OperatorFactory {
  static bool IsExistOp(const char*), IsExistOp(const std::string&);
  static Operator CreateOperator(const char*, const char*), CreateOperator(const std::string&, const std::string&);
};
bool OperatorFactory::IsExistOp(const char*) { return true; }
bool OperatorFactory::IsExistOp(const std::string&) { return true; }
Operator OperatorFactory::CreateOperator(const char* name, const char*) { return Operator(name); }
Operator OperatorFactory::CreateOperator(const std::string& name, const std::string&) { return Operator(name); }
}  // namespace ge

extern "C" {

// Passes a call to the device's process, and waits for its answer.
int rig_call(const char* name, const double* floats, const int64_t* words, va_list* more_words) {
  std::lock_guard<std::mutex> hold(device_mutex);
  if (channel < 0) start_device();
  Request request{{}, current_device};
  strncpy(request.name, name, sizeof request.name - 1);
  memcpy(request.floats, floats, sizeof request.floats);
  for (int at = 0; at < kMostWords; at++) request.words[at] = at < 8 ? words[at] : va_arg(*more_words, int64_t);
  transfer(true, &request, sizeof request);
  Answer answer;
  transfer(false, &answer, sizeof answer);
  if (answer.is_fault) {
    fault_code = answer.code, fault_message = answer.message;
    return 0;
  }
  if (answer.code) recent_message = answer.message;
  return answer.code;
}

const char* aclGetRecentErrMsg() {
  thread_local std::string reported;
  reported = recent_message;
  recent_message.clear();
  return reported.empty() ? nullptr : reported.c_str();
}

int aclInit() {
  if (!opened_by) opened_by = getpid();
  return 0;
}

int aclrtSetDevice(int device) {
  if (opened_by && opened_by != getpid()) return kInternal;  // CANN does not survive a fork
  if (device < 0 || device >= kDevices) return kBadDevice;
  current_device = device;
  return 0;
}

int aclrtGetDevice(int* device) {
  if (current_device < 0) return kNoContext;
  *device = current_device;
  return 0;
}

int aclrtGetMemInfo(int, size_t* free, size_t* total) {
  *free = *total = size_t{64} << 30;
  return 0;
}

int aclrtSynchronizeStream() { return synchronise(); }
int aclrtSynchronizeStreamWithTimeout() { return synchronise(); }
int aclrtSynchronizeDevice() { return synchronise(); }
int aclrtSynchronizeDeviceWithTimeout() { return synchronise(); }

const char* aclrtGetSocName() { return "Ascend910B3"; }
size_t aclGetCompileoptSize() { return sizeof "disable"; }

// Each of these does one thing, and succeeds.
#define ENTRY(signature, statement) \
  int signature {                   \
    statement;                      \
    return 0;                       \
  }
ENTRY(aclrtGetDeviceCount(uint32_t* count), *count = kDevices)
ENTRY(aclrtGetCurrentContext(void** context), *context = &current_device)
ENTRY(aclrtGetPrimaryCtxState(int device, uint32_t*, int* active), *active = device == current_device)
ENTRY(aclrtGetRunMode(int* mode), *mode = 1 /* ACL_HOST */)
ENTRY(aclrtQueryEventStatus(void*, int* status), *status = 1 /* complete */)
ENTRY(aclGetCompileopt(int, char* value), strcpy(value, "disable"))
ENTRY(aclsysGetCANNVersion(int, char* version), strcpy(version, CANN_VERSION))
ENTRY(aclsysGetVersionStr(char*, char* version), strcpy(version, CANN_VERSION))
ENTRY(aclrtMemset(void* to, size_t, int value, size_t size), memset(to, value, size))
ENTRY(aclrtMemsetAsync(void* to, size_t, int value, size_t size), memset(to, value, size))
ENTRY(aclrtMemcpy(void* to, size_t, void* from, size_t size), memmove(to, from, size))
ENTRY(aclrtMemcpyAsync(void* to, size_t, void* from, size_t size), memmove(to, from, size))
ENTRY(aclrtMemcpyAsyncWithCondition(void* to, size_t, void* from, size_t size), memmove(to, from, size))
ENTRY(aclrtCreateContext(void** handle), *handle = new char)
ENTRY(aclrtCreateStream(void** handle), *handle = new char)
ENTRY(aclrtCreateStreamWithConfig(void** handle), *handle = new char)
ENTRY(aclrtCreateEvent(void** handle), *handle = new char)
ENTRY(aclrtCreateEventWithFlag(void** handle), *handle = new char)
ENTRY(aclrtCreateEventExWithFlag(void** handle), *handle = new char)
ENTRY(aclrtMallocPhysical(void** handle), *handle = new char)

int aclrtMalloc(void** address, size_t size) { return allocate(address, size); }
int aclrtMallocAlign32(void** address, size_t size) { return allocate(address, size); }
int aclrtMallocHost(void** address, size_t size) { return allocate(address, size); }
int aclrtReserveMemAddress(void** address, size_t size) { return allocate(address, size); }
int aclrtFree(void* address) { return release(address); }
int aclrtFreeHost(void* address) { return release(address); }

Object* aclCreateTensor(const int64_t* shape, int64_t rank, int dtype, const int64_t* strides, int64_t offset,
                        int format, const int64_t*, uint64_t, void* data) {
  auto tensor = new Object{dtype, format, rank, offset, data};
  for (int64_t axis = rank - 1, dense = 1; axis >= 0; dense *= shape[axis--]) {
    tensor->shape[axis] = shape[axis];
    tensor->strides[axis] = strides ? strides[axis] : dense;
  }
  return tensor;
}

// After a kernel whose output's shape depends on values. The caller deletes the array.
int aclGetViewShape(const Object* tensor, int64_t** shape, uint64_t* rank) {
  *shape = static_cast<int64_t*>(memcpy(new int64_t[kMostAxes], tensor->shape, sizeof tensor->shape));
  *rank = tensor->rank;
  return 0;
}

// FRACTAL_NZ pads the last two axes to tiles. The rig's kernels keep the elements in rows all the same.
int aclnnNpuFormatCastCalculateSizeAndFormat(const Object* tensor, int format, int, int64_t** shape, uint64_t* rank,
                                             int* actual_format) {
  aclGetViewShape(tensor, shape, rank);
  *actual_format = format;
  if (format == kFractalNz) {
    int64_t* last = *shape + *rank - 2;
    int64_t rows = last[0], columns = last[1];
    last[0] = (columns + kTile - 1) / kTile, last[1] = (rows + kTile - 1) / kTile, last[2] = last[3] = kTile;
    *rank += 2;
  }
  return 0;
}

Object* aclCreateScalar(void* value, int dtype) { return hold_values(dtype, value, 1, dtype == kComplex128 ? 16 : 8); }
Object* aclCreateIntArray(void* values, int64_t count) { return hold_values(kInt64, values, count, count * 8); }
Object* aclCreateFloatArray(void* values, int64_t count) { return hold_values(kFloat32, values, count, count * 4); }
Object* aclCreateBoolArray(void* values, int64_t count) { return hold_values(kBool, values, count, count); }
Object* aclCreateTensorList(void* items, int64_t count) { return aclCreateIntArray(items, count); }
Object* aclCreateScalarList(void* items, int64_t count) { return aclCreateIntArray(items, count); }

// For the operator compiler. Of its operators only Identity, which changes a format, does anything here.
void* aclCreateTensorDesc() { return new char; }
Object* aclCreateDataBuffer(void* data, int64_t size) { return new Object{kUint8, 0, 1, 0, data, {size}, {1}}; }
void* aclrtAllocatorCreateDesc() { return new char; }
void* aclopCreateAttr() { return new char; }
}
