# Car or background, on N-CARS: five steps of 20 ms through a DenseNet without delays. Give the dataset with --data.
version: 2
name: ncars
input: {size: [40, 40], dt_ms: 20, duration_ms: 100}
neuron: {tau_mem_ms: 50, learn: [threshold, tau_mem]}
backbone: {family: densenet, growth: 8, blocks: 2, layers_per_block: 2, edges: {"*->*": {delay: 0}}}
head: {stacks: [{blocks: 1, pool: false, channels: 56}, {blocks: 3}]}
task: {kind: classify, classes: 2}
data:
  dataset: ncars
  fit: stretch  # each recording is a crop of its own size
  augment: {shift: 3, flip: true, zoom: 0.15, drop: 0.6, cutout: 0.3, speed: 0.3, invert: true}
train: {epochs: 36, lr: 0.006, spiking_weight_decay: 0.01, initial_rate: 0.08}
