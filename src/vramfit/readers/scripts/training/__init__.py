"""What the reader knows of torch, transformers, peft, TRL, accelerate, DeepSpeed and the libraries built on them.

`library` answers the calls. `models`, `data`, `trainers` and `loops` hold the objects that they make, and `lengths`
bounds each list of tokens. What happens on the card is noted as the events of `script`, which `runs` turns into runs.
"""
