model_name_or_path: HuggingFaceTB/SmolVLM-256M-Instruct
train_file: runs/shapes/train.jsonl
output_dir: runs/images
max_pixels: 262144  # one tile of 512 x 512, where the processor would make 17
lora_r: 16
learning_rate: 5.0e-4
global_batch_size: 6
num_train_epochs: 1
logging_steps: 4
