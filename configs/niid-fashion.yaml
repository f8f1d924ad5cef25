# NIID-Bench on Fashion-MNIST at Dirichlet 0.5: FedAvg, FedProx, SCAFFOLD and FedNova.
clients: 10
participation: 1
rounds: 50
partition: {name: dirichlet, alpha: 0.5, min_size: 10}
local: {epochs: 10, batch_size: 64, lr: 0.01, momentum: 0.9, weight_decay: 0.00001}
eval: {every: 1}
tasks:
  fashion: {data: fashion_mnist, model: lenet, cost: 1, normalize: false}
sweep:
  variants:
    fedavg: {algorithm: fedavg}
    fedprox: {algorithm: {name: fedprox, mu: 0.01}}
    scaffold: {algorithm: {name: scaffold, weighted: true}}
    fednova: {algorithm: fednova}
  seeds: 3
