enabled: true
uri: null # null: $MLFLOW_TRACKING_URI, else mlflow.db in the project's folder
experiment: opcost
run_name: null # null: <model>-<data>
registered_model: opcost
