# trl sft --config trl.yaml
model_name_or_path: meta-llama/Llama-3.2-3B-Instruct
dataset_name: trl-lib/Capybara
output_dir: outputs

use_peft: true
lora_r: 32
lora_target_modules: all-linear
max_length: 2048  # nearly all of the conversations are shorter
learning_rate: 2e-4
