# PFLlib on Fashion-MNIST at Dirichlet 0.1: FedAvg, FedPer, FedRep and Ditto.
clients: 20
participation: 1
rounds: 2000
partition: {name: dirichlet, alpha: 0.1, min_size: 40}
local: {epochs: 1, batch_size: 10, lr: 0.005}
eval: {every: 1, holdout: 0.25}
tasks:
  fashion:
    data: fashion_mnist
    model: pfllib-cnn
    cost: 1
    normalize: {mean: 0.5, std: 0.5}
sweep:
  variants:
    fedavg: {algorithm: fedavg}
    fedper: {algorithm: fedper}
    fedrep: {algorithm: {name: fedrep, head_epochs: 1}}
    ditto: {algorithm: {name: ditto, lambda: 0.1}}
  seeds: 3
