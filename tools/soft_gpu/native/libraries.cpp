// cuBLAS and cuDNN, which only count. In the mode "numbers", operators.cpp computes the operators that call them.
#include "card.h"

using namespace soft;

namespace {

int call_library(const char* name, cudaStream_t stream, double seconds = 0) {
  return submit(stream, {KERNEL + seconds, {{name, 1}}, 0, 1});
}

int multiply(const char* name, cudaStream_t stream, int type, double products) {
  double speed = type == 0 ? 0.25 : type == 2 || type == 14 ? 1 : 2;  // fp32; fp16 and bf16; 8 bits or fewer
  return call_library(name, stream, 2 * products / (speed * HALF_FLOPS));
}

}  // namespace

API cublasLtMatmulDescCreate(void** descriptor) { return give(descriptor, &card()); }
SAME(cublasLtMatmulPreferenceCreate, cublasLtMatmulDescCreate)

// cuBLAS

API cublasCreate_v2(Handle** handle) { return give(handle, new Handle); }
API cublasSetStream_v2(Handle* handle, cudaStream_t stream) { return give(&handle->stream, stream); }
API cublasGetMathMode(Handle*, int* mode) { return give(mode, 0); }
API cublasSgemm_v2(Handle* handle, int, int, int m, int n, int k) { return multiply("cublasGemm", handle->stream, 0, 1.0 * m * n * k); }
API cublasGemmEx(Handle* handle, int, int, int m, int n, int k, void*, void*, int type) {
  return multiply("cublasGemm", handle->stream, type, 1.0 * m * n * k);
}
API cublasSgemmStridedBatched(Handle* handle, int, int, int m, int n, int k, void*, void*, int, long, void*, int, long, void*,
                              void*, int, long, int batch) {
  return multiply("cublasGemmBatched", handle->stream, 0, 1.0 * m * n * k * batch);
}
API cublasGemmStridedBatchedEx(Handle* handle, int, int, int m, int n, int k, void*, void*, int type, int, long, void*, int, int,
                               long, void*, void*, int, int, long, int batch) {
  return multiply("cublasGemmBatched", handle->stream, type, 1.0 * m * n * k * batch);
}
API cublasLtMatrixLayoutCreate(Matrix** matrix, int type, uint64_t rows, uint64_t columns) {
  return give(matrix, new Matrix{type, double(rows), double(columns), 1});
}
API cublasLtMatrixLayoutSetAttribute(Matrix* matrix, int which, int* value) { return which == 5 ? give(&matrix->batch, *value) : 0; }
API cublasLtMatrixLayoutDestroy(Matrix* matrix) { return delete matrix, 0; }
API cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int, void* result, int* count) {
  return memset(result, 0, 96), give(count, 1);
}
API cublasLtMatmul(void*, void*, void*, void*, Matrix* a, void*, Matrix*, void*, void*, Matrix*, void*, Matrix* d, void*, void*,
                   size_t, cudaStream_t stream) {
  bool is_fp8 = a->type == 28 || a->type == 29, is_int8 = a->type == 3;
  const char* name = is_fp8 ? "cublasLtMatmul fp8" : is_int8 ? "cublasLtMatmul int8" : "cublasLtMatmul";
  return multiply(name, stream, a->type, a->rows * a->columns * d->columns * d->batch);
}
SAME(cublasGetPointerMode_v2, cublasGetMathMode) SAME(cublasSgemmEx, cublasGemmEx) SAME(cublasDgemm_v2, cublasSgemm_v2)
SAME(cublasDgemmStridedBatched, cublasSgemmStridedBatched)

// cuDNN. Every graph of operations has one engine, which needs no workspace.

API cudnnGetStream(Handle* handle, cudaStream_t* stream) { return give(stream, handle->stream); }
API cudnnBackendCreateDescriptor(int, bool** is_convolution) { return give(is_convolution, new bool(false)); }
API cudnnBackendSetAttribute(bool* is_convolution, int, int type, int64_t count, bool** values) {
  constexpr int CONVOLUTION_MODE = 7, DESCRIPTOR = 15;
  *is_convolution |= type == CONVOLUTION_MODE;
  while (type == DESCRIPTOR && count--) *is_convolution |= values[count] && *values[count];
  return 0;
}
API cudnnBackendGetAttribute(bool* is_convolution, int, int type, int64_t wanted, int64_t* count, void* values) {
  constexpr int INT64 = 3, DESCRIPTOR = 15, INT32 = 23;
  bool is_number = type == INT64 || type == INT32, has_one = is_number || type == DESCRIPTOR;
  if (values && wanted && is_number) memset(values, 0, type == INT64 ? 8 : 4);
  if (values && wanted && type == DESCRIPTOR) **static_cast<bool**>(values) = *is_convolution;
  return give(count, has_one);
}
API cudnnBackendDestroyDescriptor(bool* descriptor) { return delete descriptor, 0; }
API cudnnBackendExecute(Handle* handle, bool* is_convolution) {
  return call_library(*is_convolution ? "cudnn convolution" : "cudnn attention", handle->stream);
}
SAME(cudnnCreate, cublasCreate_v2) SAME(cudnnSetStream, cublasSetStream_v2)
