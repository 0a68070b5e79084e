#include <deepshard/common/text.h>
#include <deepshard/config_schemas/keys.h>
#include <fmt/format.h>

#include <cmath>

namespace deepshard::config {
namespace {

Json block_schema() {
  return {{"type", "object"},
          {"properties", Json::object()},
          {"patternProperties", {{"^_", true}}},
          {"additionalProperties", false}};
}

Json number_schema(const char* type, const Range& range) {
  Json schema{{"type", type}, {"minimum", range.lowest}};
  if (std::isfinite(range.highest))
    schema[range.below_highest ? "exclusiveMaximum" : "maximum"] = range.highest;
  return schema;
}

Json value_schema(const Key& key) {
  const auto list_of = [](Json item) {
    return Json{{"type", "array"}, {"items", std::move(item)}};
  };
  if (key.type == Type::integer || key.type == Type::number)
    return number_schema(key.type == Type::integer ? "integer" : "number", key.range);
  if (key.type == Type::size)
    return {{"anyOf",
             {number_schema("integer", key.range),
              {{"type", "string"}, {"pattern", "^[0-9.eE+]+( ?([kKmMgGtT][iI]?)?[bB])?$"}}}}};
  if (key.type == Type::boolean) return {{"type", "boolean"}};
  if (key.type == Type::folder || key.type == Type::text) return {{"type", "string"}};
  if (key.type == Type::names) return list_of({{"type", "string"}});
  if (key.type == Type::counts) return list_of(number_schema("integer", key.range));
  if (key.type == Type::betas)
    return {{"allOf",
             {list_of(number_schema("number", key.range)), {{"minItems", 2}, {"maxItems", 2}}}}};
  if (key.type == Type::groups) {
    Json group = block_schema();
    group["properties"] = {{"match", {{"type", {"string", "array"}}}},
                           {"lr_scale", number_schema("number", {})},
                           {"weight_decay", number_schema("number", {})}};
    group["required"] = Json::array({"match"});
    return list_of(group);
  }
  Json names = key.choices;
  for (const std::string_view choice : key.choices) {
    if (lower_case(choice) != choice) names.push_back(lower_case(choice));
  }
  return {{"enum", names}};
}

Json key_schema(const Key& key) {
  Json schema = Json::object();
  if (key.type == Type::block || !key.members.empty()) {
    schema = block_schema();
    for (const std::string_view member : key.members)
      schema["properties"][std::string(member)] = true;
  } else if (key.type != Type::any) {
    schema["anyOf"] = {value_schema(key), {{"$ref", "#/definitions/open"}}};
  }
  if (!key.fallback.is_null()) schema["default"] = key.fallback;
  if (key.support == Support::idle)
    schema["description"] = fmt::format("No effect in deepshard: {}", key.help);
  if (key.support == Support::ignored)
    schema["description"] = "Not implemented in deepshard, and ignored";
  if (key.support == Support::refused)
    schema["description"] = "Not implemented in deepshard, and an error when it is on";
  if (key.support == Support::applied && !key.help.empty()) schema["description"] = key.help;
  return schema;
}

Json& slot_for(Json& block, std::string_view path) {
  Json& slot = block["properties"][std::string(top_block(path))];
  return top_block(path) == path ? slot : slot_for(slot, path.substr(path.find('.') + 1));
}

}  // namespace

std::string json_schema() {
  Json root = block_schema();
  root["$schema"] = "http://json-schema.org/draft-07/schema#";
  root["title"] = "ds_config.json, as deepshard reads it";
  root["definitions"]["open"]["enum"] = {"auto", nullptr};
  root["properties"]["$schema"]["type"] = "string";
  for (const Key& key : keys()) {
    Json& slot = slot_for(root, key.path);
    if (!slot.is_null()) slot.erase("default");  // it depends on the block's type
    if (slot.is_null()) slot = key_schema(key);
    if (last_name(key.path).starts_with("stage3_")) {
      slot_for(root, fmt::format("zero_optimization.{}", last_name(key.path).substr(7))) =
          key_schema(key);
    }
  }
  for (const std::string_view old : kOldSpellings)
    slot_for(root, old)["deprecationMessage"] =
        "An old spelling; deepshard validate names the new one";
  return root.dump(1) + "\n";
}

}  // namespace deepshard::config
