// Cases under upstream's names. Like upstream's, each skips unless it has its own number of ranks and its variables.
#include <gtest/gtest.h>
#include <mpi.h>

#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <string>
#include <vector>

namespace {

enum Flags { kLogsTransport = 1, kNeedsLlamaVariable = 2, kSpawns = 4 };
constexpr int kLlamaDisagg = kLogsTransport | kNeedsLlamaVariable;

struct Case {
  std::string binary, suite, name;
  int ranks;
  int flags = 0;
  std::vector<std::string> data = {};
};

Case llamaDisagg(std::string prefix, int ranks, std::string fixture = "DisaggParamsTest", int flags = kLlamaDisagg) {
  return {"disaggExecutorTest", prefix + "/" + fixture, "Tokens/0", ranks, flags, {"llama-1", "llama-n"}};
}

Case llamaExecutor(std::string suite, std::string name, int ranks) {
  return {"executorTest", suite, name, ranks, kNeedsLlamaVariable, {"llama-n", "multi_lora"}};
}

const std::vector<Case> kCases = {
    {"mpiUtilsTest", "MPIUtils", "SendRecv", 4},
    {"mpiUtilsTest", "MPIUtils", "SessionCommunicator", 4},
    {"cacheTransceiverTest", "SymmetricalCacheTest", "SimpleTest", 2},
    {"cacheTransceiverTest", "AsymmetricCaseTest0/AsymmetricalCacheTest", "TestCase/0", 8, kLogsTransport},
    llamaExecutor("LlamaExecutorTest/AllParamsTest", "TokenComparison/BW1_llama_tp4_pp1_cp1_OrchMode", 1),
    llamaExecutor("LlamaExecutorTest/LogitsProcParamsTest", "All/llama_tp4_pp1_cp1", 4),
    llamaExecutor("LlamaExecutorGuidedDecodingTest/GuidedDecodingParamsTest", "All/llama_tp4_pp1_cp1", 4),
    {"encDecTest", "T5MultiGPUTest/EncDecParamsTest", "Forward/t5_small_TP4_PP1", 4, 0, {"t5"}},
    {"trtGptModelRealDecoderTest", "LlamaTests/ParamTest", "Test/TP4", 4, 0, {"llama-n"}},
    {"trtGptModelRealDecoderTest", "LlamaTests/ParamTest", "Test/PP4", 4, 0, {"llama-n"}},
    {"trtGptModelRealDecoderTest", "LlamaTests/ParamTest", "Test/TP2PP2", 4, 0, {"llama-n"}},
    {"disaggExecutorTest", "GptDisaggSymmetricExecutorTest/DisaggParamsTest", "Tokens/0", 2, kLogsTransport, {"gpt"}},
    llamaDisagg("LlamaTP2DisaggSymmetricExecutorTest", 4),
    llamaDisagg("LlamaPP2DisaggSymmetricExecutorTest", 4),
    llamaDisagg("LlamaTP2PP2DisaggSymmetricExecutorTest", 8),
    llamaDisagg("LlamaConPP2GenTP2DisaggAsymmetricExecutorTest", 4),
    llamaDisagg("LlamaConTP2PP2GenPP2DisaggAsymmetricExecutorTest", 6),
    llamaDisagg("LlamaCon4TP1Gen1TP4DisaggAsymmetricExecutorTest", 8),
    llamaDisagg("LlamaCon2TP1Gen2TP2DisaaggOrchestrator", 7, "DisaggOrchestratorParamsTest"),
    llamaDisagg("LlamaCon2TP2Gen2TP1DisaaggSpawnOrchestrator", 1, "DisaggOrchestratorParamsTest",
                kLlamaDisagg | kSpawns),
};

void logTransport() {
  if (std::getenv("TRTLLM_USE_UCX_KVCACHE")) {
    std::puts("[TensorRT-LLM][INFO] Enable UCX KV cache transport.");
  } else if (std::getenv("TRTLLM_USE_MPI_KVCACHE")) {
    std::puts("[TensorRT-LLM][INFO] Enable MPI KV cache transport.");
  }
  std::fflush(stdout);
}

int countRanks(MPI_Comm communicator) {
  int one = 1, count = 0;
  MPI_Allreduce(&one, &count, 1, MPI_INT, MPI_SUM, communicator);
  return count;
}

class Test : public testing::Test {
 public:
  explicit Test(Case spec) : spec_(spec) {}

  void TestBody() override {
    bool lacksVariable = (spec_.flags & kNeedsLlamaVariable) && !std::getenv("RUN_LLAMA_MULTI_GPU");
    if (countRanks(MPI_COMM_WORLD) != spec_.ranks || lacksVariable || std::getenv("MINIATURE_SKIPS")) GTEST_SKIP();
    // The working directory is cpp/build/tests.
    for (const auto& name : spec_.data) ASSERT_TRUE(std::filesystem::exists("../../tests/resources/data/" + name));
    if (spec_.flags & kSpawns) {
      MPI_Comm workers;
      MPI_Comm_spawn(std::filesystem::read_symlink("/proc/self/exe").c_str(), MPI_ARGV_NULL, 2, MPI_INFO_NULL, 0,
                     MPI_COMM_SELF, &workers, MPI_ERRCODES_IGNORE);
      EXPECT_EQ(countRanks(workers), 2);
      MPI_Comm_disconnect(&workers);
    } else if (spec_.flags & kLogsTransport) {
      logTransport();
    }
  }

 private:
  Case spec_;
};

int runTests(int argc, char** argv) {
  testing::InitGoogleTest(&argc, argv);
  for (const Case& spec : kCases) {
    if (spec.binary != std::filesystem::path(argv[0]).filename()) continue;
    testing::RegisterTest(spec.suite.c_str(), spec.name.c_str(), nullptr, nullptr, __FILE__, __LINE__,
                          [spec]() { return new Test(spec); });
  }
  return RUN_ALL_TESTS();
}

// Upstream's orchestrator holds no KV cache, so only its workers name the transport.
int serve(MPI_Comm parent) {
  logTransport();
  countRanks(parent);
  return MPI_Comm_disconnect(&parent);
}

}  // namespace

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  MPI_Comm parent;
  MPI_Comm_get_parent(&parent);
  int status = parent == MPI_COMM_NULL ? runTests(argc, argv) : serve(parent);
  MPI_Finalize();
  return status;
}
