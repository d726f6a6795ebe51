# The streaming-rollout DenseNet of Kugele et al. 2020 for N-CARS, with that paper's frames and augmentation.
version: 3
name: rollout_ncars
input: {size: [30, 40], duration_ms: 100, frames: 8, standardize: true}
neuron: {model: relu}
backbone: {family: rollout, growth: 9, blocks: 3, layers_per_block: 5, dropout: 0}
outputs: {per_frame: true}
head: {stacks: [], bias: false}
task: {kind: classify, classes: 2}
data:
  dataset: ncars
  fit: stretch
  split: {validation: 0.2}
  augment: {shift: [3, 4], flip: true}
# The paper's training configuration needs many more updates to exceed chance accuracy: backbone.dropout 0.2, and
# train: {epochs: 300, batch_size: 32, optimizer: adam, lr: 1e-3, schedule: {kind: steps, at: [0.6, 0.8], factor: 0.1}}
train:
  epochs: 30
  batch_size: 8
  lr: 0.002
  weight_decay: 1e-5
  penalties: {activation: 1e-4}
  output_weights: uniform
