version: 2
name: network
input:
  size: [12, 16]
  channels: 2
  standardize: false
  dt_ms: 5.0
  steps: 4
neuron:
  model: lif
  threshold: 1.0
  tau_mem_ms: 20.0
  tau_syn_ms: 0.0
  per: layer
  surrogate: {kind: triangle, width: 1.0, scale: 1.0}
  reset: subtract
  detach_reset: false
backbone:
  layers:
    a:
      op: conv
      delay: 0
      merge: concat
      channels: 2
      stride: [2, 2]
  dropout: 0.0
  precision: float32
  edges: {}
outputs: {count: 1, per_frame: false}
head:
  stacks: []
  dropout: 0.1
  classifier: true
  bias: true
task: {kind: classify, classes: 2}
stream: {reset: true}
data:
  dataset: folder
  options: {}
  path: ../data
  layout: auto
  classes: null
  limit: null
  fit: pad
  sensor: null
  clean: true
  start_ms: 0.0
  time_origin: auto
  time_unit: null
  columns: null
  camera: null
  raster: null
  label_time_unit: null
  label_origin: null
  split: {validation: 0.1, test: 0.2, by: time, seed: 0, subject: '(?:(?:(?<![A-Za-z])|(?<=[a-z])(?=[A-Z]))(?i:user|subject|subj|sub|participant|person)[
      _-]?|(?<![A-Za-z\d])[SsP])(\d+)', draw: hash, folds: null, fold: 0}
  augment:
    shift: [0, 0]
    flip: false
    flip_vertical: false
    invert: false
    zoom: 0.0
    rotate: 0.0
    cutout: 0.0
    drop: 0.0
    time_shift_ms: 0.0
    speed: 0.0
    random_window: false
    join: 0.0
train:
  epochs: 1
  batch_size: 16
  lr: 0.01
  spiking_lr: null
  seed: 0
  optimizer: adamw
  optimizer_options: {}
  weight_decay: 0.01
  spiking_weight_decay: 0.0
  momentum: 0.9
  neuron_lr_scale: 1.0
  schedule:
    kind: one_cycle
    warmup: 0.3
    at: [0.2, 0.8, 0.9]
    factor: 0.2
    options: {}
  rate_band: {low: null, high: null}
  budget: {ops: null, bandwidth: null}
  penalties: {activity: 0.0, bandwidth: 0.0, homeostasis: 0.0, activation: 0.0, target_spikes: null}
  output_weights: last
  label_smoothing: 0.0
  mix: 0.0
  class_weights: null
  teacher: null
  teacher_weight: 0.5
  teacher_temperature: 2.0
  clip_norm: null
  keep: auto
  averaging: 0.0
  patience: null
  random_membranes: false
  initial_rate: auto
  backbone_from: null
  weights_from: null
  freeze_backbone: false
  device: cpu
  backend: torch
  loss: null
  metrics: []
  callbacks: []
