test('structure', e2e_python, args: e2e_pytest + files('test_structure.py'), suite: 'unit')
test('links', e2e_python, args: e2e_pytest + files('test_links.py'), suite: 'unit')
