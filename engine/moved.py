"""Keeps the module paths of earlier releases importable.

An old path gives the names of the modules that took over its code. The project itself never imports
through one.
"""

import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

ROOT = "vergence."
MOVED = {
    "bench.accuracy": ["bench.quality.accuracy"],
    "bench.bare_model": ["bench.quality.bare_model"],
    "bench.baseline": ["bench.speed.baseline"],
    "bench.compare": ["bench.speed.compare"],
    "bench.gpu_cases": ["bench.gpu.cases"],
    "bench.gpu_engine": ["bench.gpu.engine_check"],
    "bench.gpu_kernels": ["bench.gpu.kernel_check"],
    "bench.grammar": ["bench.speed.structured_output"],
    "bench.idle_worker": ["bench.speed.idle_worker"],
    "bench.kernels": ["bench.speed.cpu_kernels"],
    "bench.load.runner": ["bench.load.driver"],
    "bench.overhead": ["bench.speed.overhead"],
    "bench.soak": ["bench.endurance.soak"],
    "bench.targets": ["bench.speed.targets"],
    "bench.traffic": ["bench.endurance.traffic"],
    "engine.blocks": ["engine.scheduler.blocks"],
    "engine.child": ["engine.ipc.child"],
    "engine.encoder_cache": ["engine.scheduler.encoder_cache"],
    "engine.executor": ["engine.ipc.executor"],
    "engine.footprint": ["engine.sizing.footprint"],
    "engine.heap": ["engine.ipc.heap"],
    "engine.host": ["engine.sizing.host"],
    "engine.lookup": ["engine.scheduler.prompt_lookup"],
    "engine.memory": ["engine.sizing.step_limits", "engine.sizing.memory"],
    "engine.precision": ["engine.sizing.precision"],
    "engine.prefixes": ["engine.scheduler.prefix_cache"],
    "engine.process": ["engine.ipc.process"],
    "engine.ray_workers": ["engine.ipc.ray_workers"],
    "engine.request": ["engine.scheduler.request"],
    "engine.shards": ["engine.specs.shards"],
    "engine.specs.shapes": ["engine.specs.decoder", "engine.specs.model"],
    "engine.speculation": ["engine.scheduler.speculation"],
    "engine.transport": ["engine.ipc.transport"],
    "engine.vision": ["engine.scheduler.encoder_planner"],
    "frontend.admission": ["frontend.requests.admission"],
    "frontend.batches.runner": ["frontend.batches.batch_run"],
    "frontend.batches.upload": ["frontend.http.upload"],
    "frontend.batches.work": ["frontend.batches.job_runner"],
    "frontend.blocking": ["frontend.sync_engine"],
    "frontend.bulk": ["frontend.requests.offline_batch"],
    "frontend.cli.process": ["frontend.cli.lifecycle"],
    "frontend.detokenizer": ["frontend.text.detokenizer"],
    "frontend.generation": ["frontend.requests.generation"],
    "frontend.grammar_checker": ["frontend.grammar.checker"],
    "frontend.grammar_trial": ["frontend.grammar.main"],
    "frontend.grammars": ["frontend.grammar.rules", "frontend.grammar.writer"],
    "frontend.http.batches": ["frontend.http.batch_routes"],
    "frontend.http.completions": ["frontend.apis.api", "frontend.apis.routes"],
    "frontend.http.files": ["frontend.http.file_routes"],
    "frontend.http.formats": ["frontend.apis.openai.errors", "frontend.apis.openai.writers"],
    "frontend.http.schemas": ["frontend.apis.openai.bodies", "frontend.apis.bodies"],
    "frontend.http.shapes": ["frontend.apis.openai.responses", "frontend.apis.openai.resources"],
    "frontend.intake": ["frontend.requests.processor"],
    "frontend.journal": ["frontend.requests.choice", "frontend.requests.journal"],
    "frontend.markup": [
        "frontend.text.reasoning",
        "frontend.tool_formats.hermes",
        "frontend.tool_formats.parser",
    ],
    "frontend.media.decoder": ["frontend.media.main"],
    "frontend.media.formats": ["frontend.media.image"],
    "frontend.media.jobs": ["frontend.media.messages"],
    "frontend.media.pixels": ["frontend.media.rgb"],
    "frontend.media.threads": ["frontend.threads"],
    "frontend.options": ["frontend.params.options"],
    "frontend.prompts.drafts": ["frontend.prompts.tokenizing"],
    "frontend.prompts.messages": ["frontend.chat_messages", "frontend.prompts.message_reader"],
    "frontend.prompts.quota": ["frontend.prompts.media_quota"],
    "frontend.prompts.tools": ["frontend.tool_formats.hermes"],
    "frontend.reply": ["frontend.text.reply"],
    "frontend.sampling": ["frontend.params.sampling", "frontend.params.resolver"],
    "frontend.structured": ["frontend.params.structured"],
    "frontend.supervisor": ["frontend.requests.supervisor"],
    "frontend.telemetry.lines": ["frontend.telemetry.log_lines"],
    "frontend.telemetry.outlet": ["frontend.telemetry.log_handler"],
    "frontend.tokenizer": ["frontend.text.tokenizer"],
    "frontend.tokenizer_files": ["frontend.text.tokenizer_files"],
    "frontend.tools": ["frontend.params.tool_choice"],
    "frontend.validation": ["frontend.params.validation"],
    "kernels.cpu.checks": ["kernels.cpu.operands"],
    "kernels.cpu.memory": ["kernels.cpu.allocators"],
    "kernels.cuda.cache": ["kernels.cuda.kv_cache"],
    "kernels.cuda.checked": ["kernels.checks.checked"],
    "kernels.cuda.chip": ["kernels.cuda.tiling"],
    "kernels.cuda.dialect": ["kernels.cuda.untyped_triton"],
    "kernels.cuda.samples": ["kernels.checks.random_inputs"],
    "kernels.cuda.trials": ["kernels.checks.trials"],
    "workers.devices": ["workers.hardware.devices"],
    "workers.draws": ["workers.sampling.step"],
    "workers.embeddings": ["workers.encoder"],
    "workers.formats": ["workers.loading.unpack"],
    "workers.grammar": ["workers.sampling.grammar"],
    "workers.matrices": ["workers.loading.linear_weights"],
    "workers.models.pixels": ["workers.models.patches"],
    "workers.profile": ["workers.hardware.peak_memory"],
    "workers.projections": [
        "workers.layers.attention",
        "workers.layers.mlp",
        "workers.layers.vocabulary",
    ],
    "workers.rotary": ["workers.layers.rotary"],
    "workers.sampler": ["workers.sampling.sampler"],
    "workers.stopwatch": ["workers.hardware.stopwatch"],
    "workers.transfer": ["workers.hardware.transfer"],
    "workers.weights": ["workers.loading.weights"],
}


class MovedModules(MetaPathFinder, Loader):
    def find_spec(self, fullname: str, path: object, target: object = None) -> ModuleSpec | None:
        moved = fullname.startswith(ROOT) and fullname.removeprefix(ROOT) in MOVED
        return ModuleSpec(fullname, self) if moved else None

    def exec_module(self, module: ModuleType) -> None:
        for successor in MOVED[module.__name__.removeprefix(ROOT)]:
            names = vars(import_module(ROOT + successor))
            vars(module).update({name: names[name] for name in names if not name.startswith("__")})


sys.meta_path.append(MovedModules())
