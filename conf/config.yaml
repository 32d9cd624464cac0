defaults:
  - _self_
  - data: default
  - model: tiny
  - task: causal_lm
  - optimizer: adamw
  - scheduler: cosine
  - trainer: default
  - curriculum: none
  - stability: monitor
  - logger: csv
  - callbacks: default
  - override hydra/job_logging: none

seed: 0
run_dir: null  # runs/<experiment>-<hash of the settings that define the run>
dry_run: false  # print the data plan and the memory estimate, without training
vars: {}  # free for your own interpolations

hydra:
  # Trimtab manages the run directory, so Hydra writes nothing for a single run.
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: runs/.sweeps/${now:%Y-%m-%d_%H-%M-%S}
    subdir: .
  hydra_logging:  # Hydra's own messages, without other libraries' INFO logs of requests and fonts
    root:
      level: WARNING
    loggers:
      hydra:
        level: INFO
  help:
    template: |
      Train a language model or a value model on a mix of your own files.

        trimtab train +experiment=demo
        trimtab train +experiment=pretrain data.sources=my/corpus
        trimtab train +experiment=sft data.sources=chat.jsonl model=pretrained model.name_or_path=NAME
        trimtab train +experiment=value data.sources=rollouts.jsonl
        trimtab train -m +experiment=pretrain data.sources=text/ optimizer.lr=1e-3,3e-3 trainer=ddp

      `python train.py` is the same as `trimtab train`. Rerun the same command to resume.
      dry_run=true prints the data plan; `--cfg job` prints every setting; `--config-dir DIR` adds
      your own experiments. `trimtab --help` lists prepare, inspect, export, score and report.

      Config groups (group=option, and +experiment=option):

      $APP_CONFIG_GROUPS
