#include <deepshard/launcher/config/options.h>

#include <cstdio>

int main(int argc, char** argv) {
  try {
    return deepshard::launcher::CommandLine("deepshard-config")
        .run(argc, argv, [](const std::string& out, const std::string& error) {
          std::fputs(out.c_str(), stdout);
          std::fputs(error.c_str(), stderr);
        });
  } catch (const std::exception& fault) {
    std::fprintf(stderr, "deepshard: error: %s\n", fault.what());
    return deepshard::launcher::kFailed;
  }
}
