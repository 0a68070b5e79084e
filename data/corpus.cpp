#include <c10/util/ScopeExit.h>
#include <deepshard/common/fail.h>
#include <deepshard/data/corpus.h>
#include <deepshard/data/encoder.h>
#include <deepshard/data/format_detection.h>
#include <deepshard/storage/durable.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <fstream>

namespace deepshard::data {
namespace {

std::string format_of(const DataArguments& arguments) {
  if (arguments.format != "auto") return arguments.format;
  std::string ending = std::filesystem::path(arguments.file()).extension();
  for (char& c : ending) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  if (ending == ".jsonl" || ending == ".ndjson" || ending == ".json") return "jsonl";
  return ending == ".bin" || ending == ".npy" ? ending.substr(1) : "text";
}

}  // namespace

std::filesystem::path cache_folder(const std::string& kind) {
  for (const auto& [variable, below] : {std::pair{"DEEPSHARD_CACHE", ""},
                                        {"XDG_CACHE_HOME", "deepshard"},
                                        {"HOME", ".cache/deepshard"}}) {
    if (const char* folder = std::getenv(variable); folder != nullptr && *folder != 0)
      return std::filesystem::path(folder) / below / kind;
  }
  fail("there is no folder for the data's tokens; set DEEPSHARD_CACHE");
}

bool Corpus::holds_tokens(const DataArguments& arguments) {
  const std::string format = format_of(arguments);
  return arguments.files.size() == 1 && (format == "bin" || format == "npy");
}

bool Corpus::holds_plain_text(const DataArguments& arguments) {
  const std::string format = format_of(arguments);
  const std::string file = arguments.file();
  if (arguments.files.size() != 1 || !std::filesystem::is_regular_file(file) ||
      (format != "text" && format != "jsonl"))
    return false;
  if (is_compressed(file) || (arguments.format == "auto" && is_table(file))) return false;
  return format == "text" ||
         starts_with_text_record(storage::MappedFile(file).bytes(), arguments.text_field);
}

Corpus::Corpus(DataArguments arguments, const models::Architecture& model, TokenizerFiles tokenizer,
               bool resumes)
    : arguments_(std::move(arguments)),
      format_(format_of(arguments_)),
      vocabulary_(model.config().vocabulary),
      files_(std::move(tokenizer)),
      resumes_(resumes) {
  if (arguments_.files.size() > 1 || std::filesystem::is_directory(arguments_.file()) ||
      format_ == "json" || format_ == "csv" || format_ == "parquet")
    fail(
        "a folder, a table or several files need deepshard prepare, and so a model with a "
        "tokenizer; otherwise, name one "
        "file of text, JSON Lines or tokens");
  if (arguments_.text_field && format_ != "jsonl")
    fail("--text-field is for JSON Lines, but {} is read as {}; see --data-format",
         arguments_.file(), format_);
  if (!arguments_.token_type.empty() && format_ != "bin")
    fail("--token-type is for .bin files, but {} is read as {}; see --data-format",
         arguments_.file(), format_);
  if (format_ == "text" || format_ == "jsonl" || !arguments_.tokenizer.empty())
    tokenizer_ = files_.open(vocabulary_);
  if (const std::vector<int64_t> ends = model.end_tokens(); tokenizer_ && !ends.empty())
    separator_ = static_cast<Token>(ends.front());
  if (!tokenizer_) separator_ = '\n';
  if (tokenizer_ && arguments_.drop_unknown_bytes) tokenizer_->drop_unknown_bytes();
  if (resumes) return;
  if (arguments_.format == "auto" && format_ == "text")
    refuse_records(arguments_.file(), storage::MappedFile(arguments_.file()).bytes());
  if (tokenizer_ && (format_ == "text" || format_ == "jsonl"))
    files_.require_applied_settings(*tokenizer_);
  if (format_ == "jsonl" && !separator_ && tokenizer_->encode("").empty())
    fail(
        "the model has no eos_token_id, so nothing would separate the texts of {}; add it to "
        "config.json",
        arguments_.file());
}

bool Corpus::has_carriage_returns() const {
  if (format_ != "text" || !tokenizer_) return false;
  const storage::MappedFile file(arguments_.file());
  return file.bytes().substr(0, size_t{1} << 20).find('\r') != std::string_view::npos;
}

void Corpus::refuse_second_bos(const TokenFile& tokens) const {
  if (resumes_ || !tokenizer_ || holds_tokens(arguments_) || tokens.size() < 2) return;
  const std::vector<Token> added = tokenizer_->encode("");
  std::array<int64_t, 2> first{};
  tokens.read(0, first);
  if (!added.empty() && std::cmp_equal(first[0], added.front()) && first[1] == first[0])
    fail(
        "the text of {} starts with the BOS token, and the tokenizer would add a second; pass "
        "--packing, which adds none then",
        arguments_.file());
}

void Corpus::refuse_unasked_bytes(const std::string& model) const {
  if (!takes_bytes() || vocabulary_ <= 256 || arguments_.byte_tokens) return;
  fail(
      "the weights are for {} tokens, but {} has no tokenizer.json, so they would get the data's "
      "bytes; add that file, pass --tokenizer, or pass --byte-tokens if bytes are meant",
      vocabulary_, model);
}

TokenFile Corpus::open(const Print& print) const {
  const std::string file = arguments_.file();
  if (format_ == "npy") return TokenFile::of_npy(file);
  if (format_ == "bin") {
    const std::map<std::string, int> widths{{"", 0}, {"uint16", 2}, {"uint32", 4}, {"int64", 8}};
    return TokenFile::of_bin(file, widths.at(arguments_.token_type), vocabulary_);
  }
  if (format_ == "text" && !tokenizer_) return TokenFile::of_bytes(file);

  const std::filesystem::path cached = cache_file();
  // The rank that gets the lock first tokenizes the file.
  std::error_code reported_below;
  std::filesystem::create_directories(cached.parent_path(), reported_below);
  const std::string lock_file = cached.string() + ".lock";
  const int lock = ::open(lock_file.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666);
  const auto unlock = c10::make_scope_exit([lock] { ::close(lock); });
  const bool waits = lock >= 0 && flock(lock, LOCK_EX | LOCK_NB) != 0;
  if (lock < 0 || TEMP_FAILURE_RETRY(flock(lock, LOCK_EX)) != 0) {
    fail("cannot keep the data's tokens in {}: {}; set DEEPSHARD_CACHE, or use deepshard tokenize",
         cached.parent_path().string(), std::generic_category().message(errno));
  }
  try {
    if (std::filesystem::exists(cached)) return TokenFile::of_npy(cached);
  } catch (const Error&) {
    print(fmt::format("the cached tokens in {} are damaged, so they are made again",
                      cached.string()));
  }
  // A rank that fails leaves its error in the lock file, so that the others need not repeat the
  // work.
  if (std::string reason; waits && std::getline(std::ifstream(lock_file), reason))
    throw Error(reason);
  std::ofstream note(lock_file);
  print(fmt::format("tokenizing {} into {}", file, cached.string()));
  try {
    write(cached);
  } catch (const Error& fault) {
    note << fault.what();
    throw;
  }
  return TokenFile::of_npy(cached);
}

int64_t Corpus::write(const std::filesystem::path& output) const {
  if (format_ != "text" && format_ != "jsonl") fail("{} holds tokens already", arguments_.file());
  const bool lines = format_ == "jsonl";
  return encode_file(
      arguments_.file(),
      {tokenizer_.get(),
       lines ? std::optional(arguments_.text_field.value_or("text")) : std::nullopt, separator_,
       TokenFile::width_for(vocabulary_), !resumes_ && !arguments_.text_field},
      output);
}

/// The name is a hash of everything that determines the file's contents.
std::filesystem::path Corpus::cache_file() const {
  const std::string file = arguments_.file();
  const std::string sampled = TokenFile::of_bytes(file).fingerprint();
  // The key uses ctime because, unlike mtime, no program can set it back.
  struct stat info{};
  stat(file.c_str(), &info);
  const std::string recipe =
      fmt::format("2 {} {} {}.{} {} {} {} {}\n{}\n{}", std::filesystem::canonical(file).string(),
                  sampled, info.st_ctim.tv_sec, info.st_ctim.tv_nsec, arguments_.drop_unknown_bytes,
                  format_, separator_.value_or(UINT32_MAX), TokenFile::width_for(vocabulary_),
                  arguments_.text_field.value_or("text"),
                  tokenizer_ ? files_.contents.at("tokenizer.json") : "");
  return cache_folder("tokens") / fmt::format("{:016x}.npy", std::hash<std::string>()(recipe));
}

}  // namespace deepshard::data
