# The smallest DenseNet of Kugele et al. 2021 on N-CARS: the baseline of sweeps/ncars.yaml.
# Its learning rate, penalties and initial rate are the best values found by sweeps/ncars_densenet.yaml.
version: 3
name: ncars_densenet
input: {size: [32, 32], dt_ms: 5, duration_ms: 100}
backbone: {family: densenet, growth: 8, blocks: 2, layers_per_block: 2}
neuron: {learn: [threshold, tau_mem, tau_syn], surrogate: {kind: triangle, width: 1.0}}
task: {kind: classify, classes: 2}
data:
  dataset: ncars
  fit: stretch
  augment: {shift: 3, flip: true, zoom: 0.15, drop: 0.3, cutout: 0.3}
train: {epochs: 5, lr: 0.0117, spiking_weight_decay: 0.01, initial_rate: 0.02}
