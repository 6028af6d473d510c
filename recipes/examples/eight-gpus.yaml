# An 8B model on one machine with eight GPUs of 80 GB. Four train it, while a vLLM server on the other four samples the
# next batch. The settings are our own choice, and the recipe has not been run on GPUs. See docs/scaling.md.
#   trl-ext check eight-gpus   # prints the server's command; add CUDA_VISIBLE_DEVICES=4,5,6,7 and -tp 4 to it
#   CUDA_VISIBLE_DEVICES=0,1,2,3 trl-ext train eight-gpus
extends: paper-base
output_dir: runs/eight-gpus
model_name_or_path: Qwen/Qwen3-8B
chat_template_kwargs: {enable_thinking: false}
plugins: [dynamic-sampling, edge-advantage, clip-cov]

num_processes: 4
gradient_accumulation_steps: 64 # a batch is one update

vllm_mode: server
vllm_server_base_url: http://localhost:8000
vllm_importance_sampling_correction: true
generate_ahead: true
top_p: 0.95
top_k: 512 # vLLM needs a bound on the candidate sets that it returns
