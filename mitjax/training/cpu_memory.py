from mitjax.training import process

prepare, kept_between_steps = process.step_on_main_thread, process.keep_cpu_memory
