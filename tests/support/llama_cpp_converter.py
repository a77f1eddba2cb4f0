"""llama.cpp's own converter, in a lasting child process, since it is slow to import and has its own `gguf`.

It knows real tokenizers only, by their hashes. So it is told to take a tiny checkpoint's vocabulary as it
takes Llama 2's, and is otherwise unchanged.
"""

import atexit
import functools
import json
import os
import subprocess
import sys
import traceback


def convert_with_llama_cpp(folder, path, outtype="f32", *flags):
    """Writes the GGUF at `path`, and returns `path`. `flags` go to convert_hf_to_gguf.py."""
    child = _child()
    print(
        json.dumps([str(folder), "--outfile", str(path), "--outtype", outtype, *flags]),
        file=child.stdin,
        flush=True,
    )
    failure = json.loads(child.stdout.readline() or '"the converter has exited"')
    assert not failure, failure
    return path


@functools.cache
def _child():
    from support.requirements import llama_cpp_models  # The child cannot import this package.

    command = [sys.executable, "-P", __file__, llama_cpp_models().parent]
    child = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    atexit.register(child.communicate)
    return child


def _serve(source):
    replies, sys.stdout = sys.stdout, sys.stderr
    sys.path[:0] = [source, f"{source}/gguf-py"]
    import convert_hf_to_gguf as converter

    def with_tiny_vocabulary(*arguments, find=converter.get_model_class, **options):
        family = find(*arguments, **options)
        writer = getattr(family, "Ministral3Model", family)  # Mistral's class leaves its work to this one.
        writer.set_vocab = writer._set_vocab_llama_hf
        return family

    converter.get_model_class = with_tiny_vocabulary
    converter.logging.disable(converter.logging.INFO)
    # Each conversion would import these again.
    import torch._dynamo  # noqa: F401
    from transformers import AutoTokenizer, PreTrainedModel  # noqa: F401

    sys.modules["conversion"].load_all_models()
    for line in sys.stdin:
        # The converter keeps flags and tensor names in its classes, so each conversion gets a fresh copy.
        if not os.fork():
            sys.argv[1:], failure = json.loads(line), None
            try:
                converter.main()
            except (Exception, SystemExit):
                failure = traceback.format_exc()
            print(json.dumps(failure), file=replies, flush=True)
            os._exit(0)
        if os.wait()[1]:
            return


if __name__ == "__main__":
    _serve(sys.argv[1])
