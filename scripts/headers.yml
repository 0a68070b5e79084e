# The headers that `pip install` fetches if they are missing. scripts/fetch_headers.sh has Debian's names for them.
name: deepshard-headers
channels:
  - conda-forge
  - nodefaults
dependencies:
  - nlohmann_json=3.12.0
  - cli11=2.6.2
  - pcre2=10.47
  - rapidjson=1.1.0
