# The VGG detector of Kugele et al. 2021, on a simulated substitute for the paper's dataset.
version: 3
name: detect-vgg
input: {size: [240, 240], dt_ms: 1, steps: 45}
neuron: {learn: [threshold, tau_mem, tau_syn], surrogate: {kind: triangle, width: 1.0}}
backbone: {family: vgg, growth: 16, blocks: 2, layers_per_block: 2}
head: {stacks: [{blocks: 1, pool: false}, {blocks: 3}]}
task: {kind: detect, classes: 10}
data: {dataset: wall, augment: {shift: 16, flip: true, zoom: 0.2}}
train: {epochs: 50, batch_size: 8, lr: 3e-3}
