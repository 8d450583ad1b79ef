# accelerate launch --config_file ds_configs/accelerate_ddp.yaml --num_processes N finetune/clm.py ...
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 2
use_cpu: false
