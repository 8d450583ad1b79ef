# Fine-tuning of ResNet-18 on a folder of images that has one subfolder for each class. It runs on a CPU.
#
#   finetune vision --config recipes/pictures-resnet.yaml --data_dir images
model_name_or_path: timm/resnet18.a1_in1k
image_size: 128
learning_rate: 1e-3
num_train_epochs: 3
