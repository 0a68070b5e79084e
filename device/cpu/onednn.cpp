#include <deepshard/config_schemas/error.h>
#include <deepshard/device/cpu/onednn.h>

#ifdef DEEPSHARD_WITH_ONEDNN
#include <dnnl.hpp>
#endif

namespace deepshard::device::cpu {

#ifdef DEEPSHARD_WITH_ONEDNN
namespace {

/// `dnnl_sgemm` would be shorter, but some builds give it only their slow reference kernel.
void run_matmul(const Gemm& g) {
  static const dnnl::engine engine(dnnl::engine::kind::cpu, 0);
  const auto matrix = [](int64_t rows, int64_t columns, const Operand& x) {
    const dnnl::memory::desc layout({rows, columns}, dnnl::memory::data_type::f32,
                                    dnnl::memory::dims{x.row_stride, x.column_stride});
    return dnnl::memory(layout, engine, const_cast<float*>(x.data));
  };
  const dnnl::memory a = matrix(g.m, g.k, g.a);
  const dnnl::memory b = matrix(g.k, g.n, g.b);
  const dnnl::memory c = matrix(g.m, g.n, {g.c, g.c_stride, 1});
  std::unordered_map<int, dnnl::memory> arguments{
      {DNNL_ARG_SRC, a}, {DNNL_ARG_WEIGHTS, b}, {DNNL_ARG_DST, c}};

  dnnl::memory::desc bias;
  dnnl::primitive_attr attributes;
  if (g.accumulate) {
    dnnl::post_ops after;
    after.append_sum();
    attributes.set_post_ops(after);
  } else if (g.bias != nullptr) {
    arguments[DNNL_ARG_BIAS] = matrix(1, g.n, {g.bias, g.n, 1});
    bias = arguments[DNNL_ARG_BIAS].get_desc();
  }

  // oneDNN keeps the kernels that it generates in a cache of its own.
#if DNNL_VERSION_MAJOR >= 3
  const dnnl::matmul::primitive_desc plan(engine, a.get_desc(), b.get_desc(), bias, c.get_desc(),
                                          attributes);
#else
  const dnnl::matmul::primitive_desc plan({a.get_desc(), b.get_desc(), bias, c.get_desc()},
                                          attributes, engine);
#endif
  dnnl::stream stream(engine);
  dnnl::matmul(plan).execute(stream, arguments);
  stream.wait();
}

}  // namespace

bool has_onednn() { return true; }

void onednn_gemm(const Gemm& gemm) {
  try {
    run_matmul(gemm);
  } catch (const dnnl::error& fault) {
    throw Error(std::string("oneDNN failed: ") + fault.what() +
                R"(; set deepshard.cpu.matrix_library to "libtorch")");
  }
}
#else
bool has_onednn() { return false; }
void onednn_gemm(const Gemm& /*gemm*/) {}
#endif

}  // namespace deepshard::device::cpu
