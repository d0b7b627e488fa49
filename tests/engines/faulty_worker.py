"""rlray's extension of vLLM's worker, with a way to inject faults into the worker's process."""

from rlray.engines.vllm_worker import WorkerExtension


class FaultyWorker(WorkerExtension):
    def remember_layer(self, name):
        """Saves a layer's parameters, and on a CPU its kernel, which holds the packed copy of its weight."""
        layer = self.get_model().get_submodule(name)
        parameters = {key: value.data.clone() for key, value in layer.named_parameters(recurse=False)}
        self.remembered = (layer, parameters, vars(layer).get("cpu_linear"))

    def restore_layer(self, only_packed_copy):
        """Puts the saved layer back, as if the updates since then had missed it."""
        layer, parameters, kernel = self.remembered
        if kernel is not None:
            layer.cpu_linear = kernel
        if not only_packed_copy:
            for key, value in parameters.items():
                layer.get_parameter(key).data.copy_(value)
