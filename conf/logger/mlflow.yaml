_target_: lightning.pytorch.loggers.MLFlowLogger
experiment_name: trimtab
run_name: ${basename:${run_dir}}
tracking_uri: ${oc.env:MLFLOW_TRACKING_URI,sqlite:///${run_dir}/mlflow.db}
