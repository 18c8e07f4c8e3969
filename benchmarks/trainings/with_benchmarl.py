"""BenchMARL's MAPPO on VMAS navigation, with its defaults."""

from benchmarl.algorithms import MappoConfig
from benchmarl.environments import VmasTask
from benchmarl.experiment import Experiment, ExperimentConfig
from benchmarl.models.mlp import MlpConfig
from stopwatch import around

config = ExperimentConfig.get_from_yaml()
config.loggers, config.evaluation, config.render, config.save_folder = ["csv"], False, False, "."
task, model = VmasTask.NAVIGATION.get_from_yaml(), MlpConfig.get_from_yaml()
job = Experiment(task, MappoConfig.get_from_yaml(), model, seed=1, config=config)
around(type(job.collector.env), "step_and_maybe_reset", 0, lambda env: int(env.batch_size.numel()))
around(type(job.collector), "rollout", 1)
around(type(job.algorithm), "process_batch", 2)
around(Experiment, "_optimizer_loop", 2)
for name in ("log_collection", "log_training", "commit"):
    around(type(job.logger), name, 3)
job.run()
