# @package _global_
# Every attack against its defenses, on embedded data. It needs the extras graph and text.
out: outputs/showcase
sweeps:
  - data=digits defense=none,dp_sgd,disk attack=loss,lira,rmia,one_run,canary epochs=100 epsilon=4
  - data=digits defense=pate attack=loss,rmia epsilon=4
  - data=digits defense=none,pfguard attack=nearest,shadow epochs=100 epsilon=4
  - data=nci model=gcn2 epochs=3 data.train_size=1024 defense=none,clip,prune,quantize,disk attack=grain,dlg,tableak
    attack.clients=4
  - data=authors defense=none,adversarial attack=attribute data.attributes=[location,occupation]
