"""Which batched functions may give a row another count of outputs than one, as far as their code shows."""

import pytest

from dscache.code import source
from dscache.code.row_counts import may_change_count

HELPERS = """
def pieces(text): return [word for part in text.split('.') for word in part.split() if word]
def all_pieces(texts): return [piece for text in texts for piece in pieces(text)]
"""
UNEVEN = [
    "return {'w': [w for t in b['t'] for w in t.split()]}",
    "return {'t': [t for t in b['t'] if t]}",
    "return {'w': all_pieces(b['t'])}",
    "out = []\nfor t in b['t']: out += pieces(t)\nreturn {'w': out}",
    "out = {'w': []}\nfor t in b['t']: out['w'].extend(pieces(t))\nreturn out",
    "out = []\nfor t in b['t']:\n for w in t.split(): out.append(w)\nreturn {'w': out}",
    "out = []\nfor t in b['t']:\n if not t: continue\n out.append(t)\nreturn {'w': out}",
    "out = []\nfor t in b['t']:\n try: out.append(int(t))\n except ValueError: pass\nreturn {'w': out}",
    "return {k: list(chain(*b[k])) for k in b}",
    "return {'w': sum(map(pieces, b['t']), [])}",
    "return {'w': ' '.join(b['t']).split()}",
    "return {'w': np.concatenate(b['lists'])}",
    "return {'n': np.repeat(b['n'], b['times'])}",
    "out = []\nfor t in b['t']:\n for at in range(0, len(t), 9): out.append(t[at : at + 9])\nreturn {'w': out}",
    "def add(out, t):\n for w in t: out.append(w)\nout = []\nfor t in b['t']: add(out, t)\nreturn {'w': out}",
    "out = {}\nfor t in b['t']:\n for w in t: out.setdefault('w', []).append(w)\nreturn out",
    "out = []\nfor t in b['t']: out = [*out, *t]\nreturn {'w': out}",
    "return {'n': np.array(b['n']).repeat(b['times'])}",
    "return {'w': b['words'].combine_chunks().flatten()}",
    "return b.explode('t')",
    "keep = b['n'] > 3\nreturn b[keep]",
    "return tokenizer(b['t'], return_overflowing_tokens=True)",
    "def each():\n for t in b['t']: yield from t\nreturn {'w': list(each())}",
]
EVEN = [
    "return tokenizer(b['t'], truncation=True)",
    "return {'w': [pieces(t) for t in b['t']]}",
    "return {'w': [[w for w in t.split() if w] for t in b['t']]}",
    "out = tokenizer([t.strip() for t in b['t']])\nout['labels'] = out['ids'].copy()\nout.pop('mask')\nreturn out",
    "out = []\nfor t in b['t']:\n if t: out.append(t)\n else: out.append(None)\nreturn {'w': out}",
    "out = []\nfor t in b['t']:\n ids = []\n for w in t: ids += w\n out.append(ids)\nreturn {'ids': out}",
    "out = []\nfor at in range(0, len(b['t']), 32): out.extend(model(b['t'][at : at + 32]))\nreturn {'e': out}",
    "out = {k: [] for k in 'ab'}\nfor t in b['t']:\n for k in out: out[k].append(t)\nreturn out",
    "x = model(**tokenizer(b['t']))[0]\nreturn {'e': torch.cat([x.mean(1), x[:, 0]], dim=-1)}",
    "return {'score': model(**tokenizer(b['t'])).logits.flatten().tolist()}",
    "return {'e': np.vstack([embed(t) for t in b['t']]), 'f': torch.cat([b['x'], b['y']], 1)}",
    "out = tokenizer(b['t'])\nfor i in range(len(b['t'])): out['ids'][i] += [eos]\nreturn out",
    "out = tokenizer(b['t'])\nfor i, t in enumerate(b['t']): out['ids'][i] = [w for w in t if w]\nreturn out",
    "out = tokenizer(b['t'])\nfor key in unused: out.pop(key, None)\nreturn out",
    "return {'label': NAMES[(b['score'] > 0.5).astype(int)]}",
    "ids = tokenizer([t for t in b['a']] + b['b'])\nreturn {'a': ids[: len(b['a'])], 'b': ids[len(b['a']) :]}",
    "return {'long': b['n'] > 3}",
]


@pytest.mark.parametrize(("body", "expected"), [*((it, True) for it in UNEVEN), *((it, False) for it in EVEN)])
def test_code_shows_whether_a_row_may_give_several_outputs(body, expected):
    text, name = HELPERS + "def fn(b):\n    " + body.replace("\n", "\n    "), f"<{body}>"
    source.remember_text(name, text)
    exec(compile(text, name, "exec"), namespace := {"__name__": "__main__"})
    assert may_change_count(namespace["fn"], {}) == expected
