# Detects real N-MNIST digits, with one to four digits placed on a larger canvas in each sample.
version: 3
name: composed
input: {size: [88, 88], dt_ms: 20, duration_ms: 100}
neuron: {tau_mem_ms: 50, learn: [threshold, tau_mem], surrogate: {kind: triangle, width: 0.5}}
backbone: {family: densenet, growth: 8, blocks: 2, layers_per_block: 1, edges: {"*->*": {delay: 0}}}
head: {stacks: [{blocks: 1, pool: false, channels: 32}, {blocks: 1, channels: 48}]}
task: {kind: detect, classes: 10}
data: {dataset: composed, augment: {shift: 4, zoom: 0.15, drop: 0.3}}
train: {epochs: 12, batch_size: 16, lr: 5e-3, initial_rate: 0.03}
