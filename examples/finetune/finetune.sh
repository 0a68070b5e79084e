#!/usr/bin/env bash
# Fine-tunes a model on a text, on 2 ranks, writes a Hugging Face folder, and samples from it:
#   hf download openai-community/gpt2 config.json tokenizer.json model.safetensors --local-dir gpt2
#   finetune.sh gpt2 text.txt tuned
set -euo pipefail
(($# == 3)) || { echo "Usage: $0 MODEL_FOLDER DATA OUTPUT_FOLDER" >&2 && exit 2; }

deepshard train --ranks 2 --config "$(dirname "$0")/ds_config.json" --model "$1" --data "$2" \
  --seq-len "${SEQ_LEN:-128}" --steps "${STEPS:-50}" --eval-fraction 0.01 --output "$3/run" --resume-if-present
deepshard export "$3/run" "$3/model"
deepshard generate "$3/model" --prompt "The" --top-k 40
