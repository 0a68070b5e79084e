#include <ATen/ops/arange.h>
#include <ATen/ops/minimum.h>
#include <ATen/ops/tensor.h>
#include <deepshard/common/fail.h>
#include <deepshard/launcher/train/lora_setup.h>
#include <fmt/ranges.h>

namespace deepshard::launcher {
namespace {

/// Applies the flags to settings that an adapter or a checkpoint has fixed, but for the dropout.
models::LoraConfig with_flags(models::LoraConfig fixed, const LoraArguments& arguments,
                              const models::Architecture& model, std::string_view owner) {
  const auto require = [&](std::string_view flag, bool agrees, const auto& value) {
    if (!agrees) fail("{} differs from that of {}, which is {}; drop the flag", flag, owner, value);
  };
  require("--lora-rank", arguments.rank.value_or(fixed.rank) == fixed.rank, fixed.rank);
  require("--lora-alpha", arguments.alpha.value_or(fixed.alpha) == fixed.alpha, fixed.alpha);
  if (!arguments.targets.empty()) {
    models::Architecture asked = model;
    asked.add_lora({.targets = arguments.targets});
    const auto is_alike = [&,
                           lora = asked.lora().value_or(fixed)](const models::LinearShape& linear) {
      return lora.adapts(linear.name) == fixed.adapts(linear.name);
    };
    require("--lora-targets", std::ranges::all_of(model.config().all_linears(), is_alike),
            fmt::format("{}", fmt::join(fixed.targets, ",")));
  }
  fixed.dropout = arguments.dropout.value_or(fixed.dropout);
  return fixed;
}

/// Returns for each of the rows `ids` whether it is next to 0, to the mean row or to another row.
/// That is how publishers reserve tokens, and how Transformers adds them.
at::Tensor looks_untrained(const at::Tensor& table, const at::Tensor& ids) {
  constexpr int64_t kRowsAtOnce = 4096;
  constexpr double kNearest = 0.01;  // of a typical row's length
  const at::Tensor rows = table.index_select(0, ids).to(at::kFloat);
  const at::Tensor own_squares = rows.square().sum(1);
  at::Tensor nearest = own_squares;  // as a square
  at::Tensor sum = rows.new_zeros({table.size(1)});
  double squares = 0;
  for (int64_t first = 0; first < table.size(0); first += kRowsAtOnce) {
    const at::Tensor others = table.slice(0, first, first + kRowsAtOnce).to(at::kFloat);
    const at::Tensor other_squares = others.square().sum(1);
    const at::Tensor is_itself = ids.unsqueeze(1).eq(at::arange(first, first + others.size(0)));
    const at::Tensor distances = own_squares.unsqueeze(1) + other_squares - 2 * rows.mm(others.t());
    nearest = at::minimum(nearest, distances.masked_fill(is_itself, INFINITY).amin(1));
    sum += others.sum(0);
    squares += other_squares.sum().item<double>();
  }
  storage::release_pages(table);
  nearest = at::minimum(nearest, (rows - sum / table.size(0)).square().sum(1));
  return nearest.le(kNearest * kNearest * squares / static_cast<double>(table.size(0)));
}

}  // namespace

void set_up_lora(const LoraArguments& arguments, const std::string& adapter,
                 const RunRecord* resumed, models::ModelSource& source) {
  const bool asks = arguments.rank || !adapter.empty();
  const models::Architecture model = source.architecture();
  if (resumed != nullptr && !resumed->lora.is_null()) {
    source.add_lora(with_flags(models::LoraConfig::read("the checkpoint", resumed->lora), arguments,
                               model, "the checkpoint"));
  } else if (!asks) {
    if (arguments.alpha || arguments.dropout || !arguments.targets.empty())
      fail("--lora-alpha, --lora-dropout and --lora-targets need --lora-rank, which turns LoRA on");
  } else if (resumed != nullptr) {
    fail(
        "the checkpoint was trained without LoRA; drop the flags for LoRA, or export it and pass "
        "that as --model");
  } else if (adapter.empty()) {
    const int64_t rank = arguments.rank.value_or(0);
    source.add_lora({rank, arguments.alpha.value_or(2 * rank), arguments.dropout.value_or(0), false,
                     arguments.targets});
  } else {
    models::Adapter trained = models::Adapter::open(adapter);
    trained.config = with_flags(trained.config, arguments, model, "the adapter");
    source.add_adapter(trained);
  }
}

void refuse_untrained_tokens(const models::ModelSource& source, const data::PreparedData& data) {
  const models::DecoderConfig& c = source.architecture().config();
  std::vector<data::PreparedData::AddedToken> tokens = data.added_tokens();
  // The padding token's embedding may be 0 by design, also where that token ends the turns.
  std::erase_if(tokens, [&](const auto& token) {
    return token.id == c.training.padding_id || token.id < 0 || token.id >= c.vocabulary;
  });
  if (tokens.empty()) return;
  std::vector<int64_t> ids;
  std::ranges::transform(tokens, std::back_inserter(ids), &data::PreparedData::AddedToken::id);
  const auto table = source.weights().find(c.names.embedding + ".weight");
  if (table == source.weights().end() ||
      table->second.sizes() != at::IntArrayRef{c.vocabulary, c.width})
    return;  // `build` says why
  const at::Tensor untrained = looks_untrained(table->second, at::tensor(ids));
  std::vector<std::string> names;
  for (int64_t i = 0; i < std::ssize(tokens); ++i) {
    if (tokens[i].is_new || untrained[i].item<bool>())
      names.push_back(config::show(tokens[i].text));
  }
  if (names.empty()) return;
  fail(
      "the data has tokens that the model has not learnt ({}), and LoRA would leave their "
      "embeddings untrained; "
      "fine-tune without LoRA, use the model's instruction-tuned version, or pass a "
      "--chat-template without them",
      fmt::join(names, ", "));
}

void require_base(const RunRecord::Base& base, const std::string& checksum, const std::string& name,
                  std::string_view flag) {
  if (checksum == base.checksum) return;
  fail(
      "the checkpoint holds only an adapter for the weights of {}, which had the checksum {}, but "
      "those of {} have {}; "
      "name the original model with {}",
      base.name, base.checksum, name, checksum, flag);
}

}  // namespace deepshard::launcher
