// Calls an FFI handler as XLA's GPU runtime does. It is built against XLA's own header, which so checks our offsets.
#include <string.h>

#include "xla/ffi/api/c_api.h"

char last_error[4096];

static XLA_FFI_Error* create_error(XLA_FFI_Error_Create_Args* args) {
  strncpy(last_error, args->struct_size >= XLA_FFI_Error_Create_Args_STRUCT_SIZE ? args->message : "too short", 4095);
  return (XLA_FFI_Error*)last_error;
}

static XLA_FFI_Error* get_stream(XLA_FFI_Stream_Get_Args* args) {
  args->stream = *(void**)args->ctx;
  return args->struct_size >= XLA_FFI_Stream_Get_Args_STRUCT_SIZE ? NULL : (XLA_FFI_Error*)last_error;
}

extern "C" const char* execute(XLA_FFI_Handler* handler, int64_t key, void* stream, void** data, int operands, int all) {
  XLA_FFI_Api api = {};
  api.XLA_FFI_Error_Create = create_error;
  api.XLA_FFI_Stream_Get = get_stream;
  XLA_FFI_Buffer buffers[32] = {};
  void* listed[32];
  for (int i = 0; i < all; i++) {
    buffers[i].data = data[i];
    listed[i] = &buffers[i];
  }
  XLA_FFI_Scalar scalar = {XLA_FFI_DataType_S64, &key};
  void* attributes[] = {&scalar};
  XLA_FFI_CallFrame frame = {};
  frame.api = &api;
  frame.ctx = (XLA_FFI_ExecutionContext*)&stream;
  frame.stage = XLA_FFI_ExecutionStage_EXECUTE;
  frame.args.size = operands;
  frame.args.args = listed;
  frame.rets.size = all - operands;
  frame.rets.rets = listed + operands;
  frame.attrs.size = 1;
  frame.attrs.attrs = attributes;
  return (const char*)handler(&frame);
}
