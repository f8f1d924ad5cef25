# The FedProx and FedAvgM report's Figure 2: 0, 50 and 90% stragglers.
extends: fedprox-mnist
eval: {every: 1}
sweep:
  variants:
    fedprox: {local.prox_mu: 2}
    partial-work: {local.prox_mu: 0}
    fedavg: {local.prox_mu: 0, stragglers.drop: true}
  grid:
    stragglers.share: [0, 0.5, 0.9]
  seeds: 5
