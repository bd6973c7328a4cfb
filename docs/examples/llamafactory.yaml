# FORCE_TORCHRUN=1 llamafactory-cli train llamafactory.yaml
model_name_or_path: Qwen/Qwen2.5-7B-Instruct
stage: sft
do_train: true
finetuning_type: full
deepspeed: zero2.json

dataset: alpaca_en_demo
template: qwen
output_dir: outputs
per_device_train_batch_size: 2
bf16: true
