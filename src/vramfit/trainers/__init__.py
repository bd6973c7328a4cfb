"""The files of TRL, Axolotl, LLaMA-Factory, peft, accelerate and DeepSpeed: reading, checking and writing them."""
