from mmdecode.api.call import Call


def call(vlm, methods=None, **options):
    """The engine and the request builder behind one `ask_many`."""
    return Call(vlm.adapter, methods=methods, **options)


def rows(made, requests):
    return [output.row for output in made.run(requests)]
