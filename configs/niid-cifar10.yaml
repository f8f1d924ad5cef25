# NIID-Bench on CIFAR-10 at Dirichlet 0.5: FedAvg, FedProx, SCAFFOLD and FedNova.
extends: niid-fashion
tasks:
  fashion: null
  cifar10:
    data: cifar10
    model: lenet
    cost: 1
    normalize: false
    augment: {flip: true, shift: 4}
sweep:
  variants:
    fedavg: {algorithm: fedavg}
    fedprox: {algorithm: {name: fedprox, mu: 0.001}}
    scaffold: {algorithm: {name: scaffold, weighted: true}}
    fednova: {algorithm: fednova}
  seeds: 3
