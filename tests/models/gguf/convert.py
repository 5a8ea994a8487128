"""Runs llama.cpp's converter on tiny checkpoints, whose tokenizer it does not know.

python convert.py CHECKOUT 'FOLDER --outfile FILE ...' ...
"""

import shlex
import sys

if __name__ == "__main__":
    checkout, *jobs = sys.argv[1:]
    sys.path[:0] = [checkout, f"{checkout}/gguf-py"]
    import convert_hf_to_gguf as converter
    from conversion.base import TextModel

    find_class = converter.get_model_class

    def with_byte_tokenizer(*arguments, **settings):
        model_class = find_class(*arguments, **settings)
        model_class.set_vocab = TextModel._set_vocab_gpt2
        return model_class

    converter.get_model_class, TextModel.get_vocab_base_pre = with_byte_tokenizer, lambda *_: "gpt-2"
    for job in jobs:
        sys.argv = ["convert", *shlex.split(job)]
        try:
            converter.main()
        except (Exception, SystemExit) as error:
            print(f"{job}: {error!r}")
