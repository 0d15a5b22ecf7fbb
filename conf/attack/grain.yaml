name: grain
_target_: privarena.attacks.inversion.Grain
clients: 20
batch: 1 # graphs that each client holds
rounds: 1 # updates that the server sees from each, and averages
local_steps: 1 # with more, a client takes that many steps of SGD and sends the change in its weights, as in FedAvg
local_lr: 0.01 # their learning rate
local_batch: null # graphs in each of those steps; null is all that the client holds
labelled: null # a share of the nodes: the client classifies nodes, with a loss on only those
dropout: null # whether the client's model is in training mode; null is true for Privarena's models, and false for yours
weights: initial # or trained
time_limit: 10 # seconds for each client
delta: ${delta}
prior: true # prefer usual ring sizes, where the graphs are molecules
