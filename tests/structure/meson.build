test('structure', e2e_python, args: e2e_pytest + files('test_structure.py'), suite: 'unit')
