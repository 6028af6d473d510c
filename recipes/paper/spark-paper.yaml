# SPARK (arXiv 2509.22624). The authors' 7B script: the plugin's defaults, the batch, the learning rate and beta.
# Ours: all else. MATH and a text model stand in for their data and their model for images.
extends: paper-base
output_dir: runs/spark-paper
plugins: [spark]

model_name_or_path: Qwen/Qwen2.5-7B-Instruct
beta: 0.001
learning_rate: 5e-7
generation_batch_size: 512 # 64 prompts, in one update
gradient_accumulation_steps: 16
vllm_gpu_memory_utilization: 0.35 # the reference model is gathered whole beside it
