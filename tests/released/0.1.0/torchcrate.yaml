# Keys in each spelling, and values that plain YAML would misread.
model_name: models.py:classification
name: pets
model_args: {num_classes: 4, seed: 1}
Image-Size: 16x24
BATCH_SIZE: [1, 02]
resize: 20x30
fit: stretch
interpolation: bicubic
mean: [0.4, 0.5, 0.6]
std: 0.25
sample_image: picture.png
device: cpu
checkpoint:
out_dir: exports
registry: registry.example.com/team
tag: 1.10
mount_from: [team/one, team/two]
kube_context: there
namespace: vision
rollback: no
rollout_deadline: 20m
node_selector:
  spot: true
