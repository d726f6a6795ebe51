# Searches skip connections and edge delays on simulated shapes. Requires no download.
version: 3
spec: ../specs/shapes.yaml
space:
  backbone.edges:
    "stem->pool1": {enabled: {choice: [true, false]}}
    "*l1->pool*": {enabled: {choice: [true, false]}}  # `*` samples each matching edge independently
    "*->pool*": {delay: {low: 1, high: 4}}
  train.penalties.bandwidth: {choice: [0, {low: 0.1, high: 10, log: true}]}
objectives: {accuracy: max, ops: min, bandwidth: min}
constraints: {longest_delay: {max: 12}}
search: {trials: 40, sampler: nsga2, asha: true, finalists: {count: 3, seeds: 2}}
