# @package _global_
# The main attacks against their defenses, on embedded data. It needs the extras graph and text.
out: outputs/showcase
sweeps:
  - data=digits epochs=100 epsilon=4 defense=none,dp_sgd,disk attack=loss,rmia,lira,one_run,canary
  - data=digits epochs=100 epsilon=4 defense=pate attack=loss,rmia
  - data=digits epochs=100 epsilon=4 defense=none,pfguard attack=nearest,shadow
  - data=nci model=gcn2 epochs=3 data.train_size=1024 defense=none,clip,prune,quantize,disk attack=grain
    attack.clients=4
  - data=nci model=gcn2 epochs=3 data.train_size=1024 defense=none,disk attack=dlg,tableak attack.clients=2
  - data=authors data.attributes=[location,occupation] defense=none,adversarial defense.rounds=2 attack=attribute
  - data=arithmetic epochs=15 defense=none,unlearn attack=extraction
