// Reads one Base64 statement a line, and prints "<index> <message>" for each that does not parse.
using System;
using System.Collections.Generic;
using System.IO;
using System.Text;
using Microsoft.SqlServer.TransactSql.ScriptDom;

static class ParseTsql
{
    static void Main()
    {
        var parser = new TSql130Parser(initialQuotedIdentifiers: true); // SQL Server 2016
        string line;
        for (var index = 0; (line = Console.ReadLine()) != null; index++)
        {
            var sql = Encoding.UTF8.GetString(Convert.FromBase64String(line));
            IList<ParseError> errors;
            parser.Parse(new StringReader(sql), out errors);
            if (errors.Count > 0)
                Console.WriteLine(index + " " + errors[0].Message.Replace('\n', ' '));
        }
    }
}
