# accelerate launch --config_file ds_configs/accelerate_zero3.yaml --num_processes N finetune/clm.py ...
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
deepspeed_config:
  zero_stage: 3
num_machines: 1
num_processes: 2
use_cpu: false
