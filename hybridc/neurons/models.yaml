# The built-in models, in the format of a spec's `neuron.model`. `learn` is the model's default for `neuron.learn`.
# Stored runs refer to these models by name, so their equations and defaults are part of the spec format.

lif:  # leaky integrate-and-fire, with a synaptic current if alpha is above 0 or learned
  state: [voltage, current]
  parameters: &lif
    threshold: &threshold {value: 1.0, min: 0.01}
    beta: &beta {tau_ms: 20}
    alpha: {tau_ms: 0}
  learn: [threshold, beta]
  step: &integrate |
    current = current + input
    voltage = voltage + current
    spike = fire(voltage - threshold)
    voltage = beta * voltage - threshold * spike
    current = alpha * current

if:  # integrate-and-fire; `fixed` parameters can be neither set nor learned
  state: [voltage, current]
  parameters: {<<: *lif, beta: {value: 1.0}}
  fixed: [beta, alpha]
  learn: [threshold]
  step: *integrate

alif:  # adaptive threshold, which each spike raises temporarily (Bellec et al. 2018)
  state: [voltage, adaptation]
  parameters:
    threshold: *threshold
    beta: *beta
    rho: {tau_ms: 200}
    gain: {value: 0.5, min: 0}
  learn: [threshold, beta, gain]
  step: |
    voltage = voltage + input
    spike = fire(voltage - threshold - gain * adaptation)
    voltage = beta * voltage - threshold * spike
    adaptation = rho * adaptation + spike

adlif:  # an adaptation current follows the voltage and the spikes; stable throughout the parameters' ranges
  state: [voltage, adaptation]
  parameters:
    threshold: *threshold
    beta: *beta
    rho: {tau_ms: 100}
    coupling: {value: 0.05, min: 0, max: 1}
    gain: {value: 0.5, min: 0}
  learn: [threshold, beta, rho, coupling, gain]
  step: |
    voltage = voltage + input - adaptation
    spike = fire(voltage - threshold)
    adaptation = rho * adaptation + (1 - rho) * (coupling * voltage + gain * spike)
    voltage = beta * voltage - threshold * spike

resonate:  # resonate-and-fire (Izhikevich 2001): a damped rotation by omega radians per step
  state: [voltage, quadrature]
  parameters:
    threshold: *threshold
    beta: *beta
    omega: {value: [0.05, 0.5], min: 0, max: 3.14159}
  learn: [threshold, beta, omega]
  step: |
    voltage = voltage + input
    spike = fire(voltage - threshold)
    voltage = beta * voltage - threshold * spike
    damped = beta * quadrature
    quadrature = sin(omega) * voltage + cos(omega) * damped
    voltage = cos(omega) * voltage - sin(omega) * damped

li:  # a leaky integrator, which never fires and outputs its voltage
  state: [voltage]
  parameters: {beta: *beta}
  learn: [beta]
  step: |
    spike = voltage + input
    voltage = beta * spike

relu:
  step: spike = relu(input)

none:  # outputs its input unchanged
  step: spike = input
